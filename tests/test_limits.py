"""Beyond the stated limits, a call is refused before anything of that size is made."""

import pytest
import torch

from pymmperf import linear_cross_entropy, pad_segments, plan_balance, take_segments, unpad_segments, zigzag_restore
from tests.helpers import assert_same_error


def repeated(*shape, dtype=torch.int64):
    return torch.zeros((), dtype=dtype).expand(shape)


CALLS = {
    "costs has 1000000000000 entries": lambda: plan_balance(repeated(10**12), [0], 2),
    f"costs has {10**30} entries": lambda: plan_balance(range(10**30), [0], 2),
    "owners has 67108865 entries, more than the limit of 67108864": lambda: plan_balance([1], repeated(2**26 + 1), 2),
    "world_size must be at most 1048576": lambda: plan_balance([1], [0], 2**20 + 1),
    "world_size must be at most 1048576, got 1000000000000": lambda: zigzag_restore(torch.ones(0), world_size=10**12),
    "starts has 1000000000000 entries": lambda: take_segments(torch.ones(1), repeated(10**12), repeated(10**12)),
    # Contiguous, and so read in place by the native back end. Its pages are never touched.
    "lengths has 67108865 entries": lambda: unpad_segments(torch.ones(1, 1), torch.empty(2**26 + 1, dtype=torch.int64)),
    "1099511627778 elements, more than the limit": lambda: pad_segments(torch.ones(1, 2), [1], length=2**39 + 1),
    "4398046511104 elements": lambda: take_segments(repeated(2**40, 2), [0, 0], [2**40, 2**40]),
    "labels has 4294967297 tokens": lambda: linear_cross_entropy(
        repeated(2**32 + 1, 4, dtype=torch.float32), torch.ones(3, 4), repeated(2**32 + 1)
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_beyond_a_limit(message):
    assert_same_error(CALLS[message], ValueError, message)


def test_at_the_limit_of_ranks(backend):
    assert plan_balance([2, 1], [0, 0], 2**20).loads_after.max() == 2
