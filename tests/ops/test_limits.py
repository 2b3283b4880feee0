"""Beyond the stated limits, a call is refused before anything of that size is made. Python and C++ agree on them."""

import numpy as np
import pytest
import torch

import pymmperf
from pymmperf import (
    SequenceSharding,
    linear_cross_entropy,
    pad_segments,
    plan_balance,
    take_segments,
    unpad_segments,
    zigzag_restore,
)
from pymmperf.backend import loader
from pymmperf.compat.mindspeed import _packed, chunkloss, communications
from pymmperf.compat.mindspeed.data_balance import post_mbs_balancing_greedy_without_pad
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
    settings = arguments.checked_settings(hidden, weight, None, arguments.Options("sum", -100))
    is_served = small.shortcut(hidden, weight, None, labels, "sum", -100, 0.0, 0.0) is not None
    assert small.is_small(hidden, weight, labels, settings) == is_served == (spare == 0)
    assert not small.is_small(hidden, weight, labels, settings._replace(workspace_bytes=8 * values))


def test_at_the_limit_of_ranks(backend):
    assert plan_balance([2, 1], [0, 0], 2**20).loads_after.max() == 2


def floats(*shape):
    return repeated(*shape, dtype=torch.float32)


def first_batch(pad_to_multiple=1, **fields):
    batches = [{"input_ids": torch.ones(2, 3, dtype=torch.int64), **fields}]
    return next(iter(pymmperf.balance_samples(batches, pad_to_multiple=pad_to_multiple)))


def encode(x):
    pymmperf.balance_encoder(encoder := torch.nn.Identity(), pymmperf.EncoderSpec(inputs={"input": pymmperf.Rows()}))
    return encoder(x)


HUGE, HEAD = 10**14, torch.ones(3, 4)
OTHER_CALLS = {
    "a nested range": lambda: plan_balance([range(HUGE)], [0], 2),
    "a wide table": lambda: post_mbs_balancing_greedy_without_pad(repeated(1, HUGE), 2),
    "unpad_segments": lambda: unpad_segments(floats(1, HUGE), [HUGE]),
    "zigzag_shard": lambda: pymmperf.zigzag_shard(floats(HUGE), rank=0, world_size=1),
    "zigzag_restore": lambda: zigzag_restore(floats(HUGE), world_size=1),
    "ragged_all_gather": lambda: pymmperf.ragged_all_gather(floats(HUGE)),
    "ragged_split": lambda: pymmperf.ragged_split(floats(HUGE), gradient="gather"),
    "causal_lm_loss": lambda: pymmperf.causal_lm_loss(floats(1, HUGE, 4), HEAD, repeated(1, HUGE)),
    "causal_lm_loss, empty rows": lambda: pymmperf.causal_lm_loss(floats(HUGE, 0, 4), HEAD, repeated(HUGE, 0)),
    "loss_denominator": lambda: pymmperf.loss_denominator([repeated(1, HUGE)], mode="token_mean"),
    "a sharding's length": lambda: SequenceSharding(2**63 - 1, None, pad_multiple=2),
    "a sharding's padding": lambda: SequenceSharding(2, None, cu_seqlens=[0, 1, 2], pad_multiple=2**32),
    "split": lambda: SequenceSharding(2**20, None).split(floats(2**30, 2**20)),
    "gather": lambda: SequenceSharding(2**20, None).gather(floats(2**30, 2**20)),
    "ulysses": lambda: pymmperf.ulysses_attention(max, *[floats(HUGE, 2, 4, 2)] * 3, SequenceSharding(4, None)),
    "shard_batch": lambda: pymmperf.shard_batch({"labels": repeated(HUGE, 4)}, SequenceSharding(4, None)),
    "samples": lambda: first_batch(input_ids=repeated(HUGE, 2)),
    "a sample's tokens": lambda: first_batch(input_ids=repeated(1, HUGE)),
    "a sample's images": lambda: first_batch(pixel_values=floats(HUGE, 3, 2, 2)),
    "pad_to_multiple": lambda: first_batch(pad_to_multiple=2**33),
    "balance_encoder": lambda: encode(floats(HUGE, 2)),
    "CostModel": lambda: pymmperf.CostModel()(range(HUGE)),
    "cal_split_sizes": lambda: communications.cal_split_sizes(4, HUGE),
    "get_packed_seq_params": lambda: _packed.get_packed_seq_params(torch.tensor([8]), HUGE),
    "get_index": lambda: _packed.get_index([HUGE], 0, 2),
    "pad_input": lambda: _packed.pad_input(torch.ones(2), [2], [HUGE]),
    "chunk_loss": lambda: chunkloss.chunk_loss(floats(1, HUGE, 4), HEAD, None, chunkloss.calculate_lm_loss, [{}], 1),
    "calculate_lm_loss": lambda: chunkloss.calculate_lm_loss(floats(1, HUGE, 4), HEAD, shift_labels=repeated(1, HUGE)),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_limits_hold_wherever_a_size_comes_in(name):
    with pytest.raises(ValueError, match=r"more than the limit|must be at most"):
        OTHER_CALLS[name]()


def test_a_patched_model_has_the_limit_on_tokens():
    pytest.importorskip("transformers")
    from tests.support.tiny_qwen import tiny_model

    pymmperf.patch_model(model := tiny_model().train())
    with pytest.raises(ValueError, match=f"has {HUGE} tokens"):
        model(input_ids=repeated(1, HUGE), labels=repeated(1, HUGE))


def test_numbers_that_their_type_cannot_hold():
    with pytest.raises(ValueError, match="tolerance must be finite"):
        plan_balance([1], [0], 2, tolerance=10**400)
    assert SequenceSharding(2**31 - 1, None).padded_cu_seqlens.tolist() == [0, 2**31 - 1]
    with pytest.raises(ValueError, match="more than int32 holds"):
        _ = SequenceSharding(2**31, None).padded_cu_seqlens
