"""Beyond the stated limits, a call is refused before anything of that size is made. Python and C++ agree on them."""

import numpy as np
import pytest
import torch

from pymmperf import linear_cross_entropy, pad_segments, plan_balance, take_segments, unpad_segments, zigzag_restore
from pymmperf.backend import loader
from pymmperf.ops.checks import MAX_ITEMS, MAX_RANKS
from pymmperf.ops.cross_entropy import arguments, small
from tests.support.helpers import assert_same_error


def repeated(*shape, dtype=torch.int64):
    return torch.zeros((), dtype=dtype).expand(shape)


CALLS = {
    "costs has 1000000000000 entries": lambda: plan_balance(repeated(10**12), [0], 2),
    f"costs has {10**30} entries": lambda: plan_balance(range(10**30), [0], 2),
    "owners has 67108865 entries, more than the limit of 67108864": lambda: plan_balance([1], repeated(2**26 + 1), 2),
    f"items_per_rank has {10**20} entries": lambda: plan_balance([1], [0], 2, items_per_rank=range(10**20)),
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


def test_the_native_library_has_the_same_limits():
    native, lengths = loader.load(), torch.empty(MAX_ITEMS + 1, dtype=torch.int64)
    assert native.unpad_table(lengths, 1, 1, False) is None
    with pytest.raises(ValueError, match="but padded has 1 items"):  # The next check, so the count has passed.
        native.unpad_table(lengths[:MAX_ITEMS], 1, 1, False)
    item = np.zeros(1, dtype=np.int64)
    assert native.plan_balance(item, item, item, MAX_RANKS, 0, 0, None).tolist() == [0]
    with pytest.raises(ValueError, match="world_size is out of range"):
        native.plan_balance(item, item, item, MAX_RANKS + 1, 0, 0, None)


@pytest.mark.parametrize("spare", [0, -1])
def test_both_ways_to_the_small_loss_end_at_the_same_size(monkeypatch, spare):
    hidden, weight, labels = torch.ones(5, 3), torch.ones(7, 3), torch.zeros(5, dtype=torch.int64)
    values = hidden.numel() + weight.numel() + labels.numel() + 5 * 7 + 7  # With the logits, and a bias.
    monkeypatch.setattr(small, "MAX_VALUES", values + spare)
    settings = arguments.checked_settings(hidden, weight, None, "sum", -100, 0.0, 0.0, None, None)
    is_served = small.shortcut(hidden, weight, None, labels, "sum", -100, 0.0, 0.0) is not None
    assert small.is_small(hidden, weight, labels, settings) == is_served == (spare == 0)
    assert not small.is_small(hidden, weight, labels, settings._replace(workspace_bytes=8 * values))


def test_at_the_limit_of_ranks(backend):
    assert plan_balance([2, 1], [0, 0], 2**20).loads_after.max() == 2
