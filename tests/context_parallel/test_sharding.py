"""Split, gather and Ulysses attention."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

from pymmperf import SequenceSharding, causal_lm_loss, linear_cross_entropy, ulysses_attention
from tests.support.grid import mixed_backends, orders
from tests.support.helpers import assert_same_bits
from tests.support.parallel_reference import assert_close, averaged, document_attention, shard_positions, take_positions
from tests.support.ranks import counted_collectives, on_ranks


def shardings():
    """(sharding, this rank's positions, its options)"""
    ranks = dist.get_world_size()
    shapes = [(16, {}), (7, {}), (1, {}), (8, {"cu_seqlens": [0, 5, 8]}), (9, {"pad_multiple": ranks})]
    chosen = [(length, order | options) for order, (length, options) in product(orders(ranks), shapes)]
    for length, options in [*chosen, (6, {"sizes": [0, 6] if ranks == 2 else [1, 0, 3, 2]})]:
        positions = shard_positions(length, ranks, **options)[dist.get_rank()]
        yield SequenceSharding(length, dist.group.WORLD, **options), positions, options


@on_ranks(2, 4)
def test_a_gather_undoes_a_split_in_one_collective():
    layouts = [((), torch.int16), ((2,), torch.bfloat16), ((5, 8), torch.bool), ((0,), torch.float32)]
    for turn, ((sharding, positions, _), (before, dtype)) in enumerate(product(shardings(), layouts)):
        whole = (torch.rand(*before, sharding.length, 3) * 99 - 9).clamp(min=0).to(dtype)
        with mixed_backends(turn // len(layouts)), counted_collectives() as seen:
            shard = sharding.split(whole, dim=-2, fill=1)
            assert_same_bits(sharding.gather(shard, dim=-2), whole)
        assert_same_bits(shard, take_positions(whole, positions, -2, fill=1))
        assert seen.total() == 1
    empty = SequenceSharding(0, dist.group.WORLD, order="zigzag")
    assert empty.gather(empty.split(torch.zeros(2, 0, 3))).shape == (2, 0, 3)


@on_ranks(2, 4)
def test_parameters_before_inside_and_after_the_region_get_one_process_gradients():
    for turn, ((sharding, _, options), gather_gradient) in enumerate(product(shardings(), (False, True))):
        x = torch.randn(2, sharding.length, 3).double()
        parameters = before, inside, after = [torch.randn(3, 3).double().requires_grad_() for _ in range(3)]
        with mixed_backends(turn // 2):
            shard = sharding.split(x @ before, gather_gradient=gather_gradient)
            loss = (sharding.gather((shard @ inside).cos()).cumsum(1) @ after).sin().sum()
        with counted_collectives() as seen:
            gradients = torch.autograd.grad(loss, parameters)
        expected = (((x @ before @ inside).cos().cumsum(1)) @ after).sin().sum()
        assert_close(averaged([loss, *gradients]), [expected, *torch.autograd.grad(expected, parameters)], note=options)
        assert seen.total() == gather_gradient


@on_ranks(2, 4)
def test_gradient_scales_are_what_was_asked_for():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    for sharding, positions, options in shardings():
        whole = torch.randn(2, sharding.length, 3).double().requires_grad_()
        upstream, shard = torch.randn_like(whole), take_positions(whole, positions, 1)
        own = take_positions(upstream, positions, 1)
        actual = [
            *torch.autograd.grad(sharding.split(whole, gather_gradient=True, gradient_scale=3), whole, own),
            *torch.autograd.grad(sharding.gather(shard, gradient_scale=0.5), shard, upstream),
            *torch.autograd.grad(sharding.gather(shard, sum_gradient=True), shard, upstream * 10**rank),
            *torch.autograd.grad(sharding.gather(shard, sum_gradient=True, gradient_scale=2), shard, upstream),
        ]
        assert_close(actual, [3 * upstream, 0.5 * own, int("1" * ranks) * own, 2 * ranks * own], note=options)


@on_ranks(2, 4)
def test_ulysses_equals_plain_attention():
    # Equal heads; whole groups; fewer key heads than ranks; uneven heads; groups that the ranks split unevenly.
    head_counts = [(4, 4), (8, 4), (4, 1), (14, 2), (9, 3)]
    for turn, ((sharding, positions, options), (heads, key_heads)) in enumerate(product(shardings(), head_counts)):
        attend, batch = document_attention(sharding.length, options.get("cu_seqlens")), 1 + turn % 3
        shapes = (heads, 4), (key_heads, 4), (key_heads, 2)
        whole = [torch.randn(batch, n, sharding.length, width).double().requires_grad_() for n, width in shapes]
        expected, shards = attend(*whole), [take_positions(x, positions, 2, fill=5) for x in whole]
        with mixed_backends(turn // 2):
            if turn % 2:
                actual = ulysses_attention(attend, *shards, sharding)
            else:
                actual = ulysses_attention(
                    lambda *inputs, attend=attend: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2),
                    *(x.transpose(1, 2).contiguous() for x in shards),
                    sharding,
                    sequence_dim=-3,
                    head_dim=2,
                ).transpose(1, 2)
        upstream = torch.randn_like(expected)
        ours = [actual, *torch.autograd.grad(actual, shards, take_positions(upstream, positions, 2, fill=5))]
        for x, plain in zip(ours, [expected, *torch.autograd.grad(expected, whole, upstream)], strict=True):
            torch.testing.assert_close(x, take_positions(plain, positions, 2), rtol=1e-10, atol=1e-12)


@on_ranks(2)
def test_bounds_that_differ_are_refused_and_none_is_this_rank_alone():
    sharding = SequenceSharding(12, dist.group.WORLD, order="zigzag", cu_seqlens=[0, 4 + 4 * dist.get_rank(), 12])
    with pytest.raises(ValueError, match="and cu_seqlens, but ranks 0 and 1 differ"):
        sharding.check()
    for name, values in {
        "length": (8, 12),
        "order": ("zigzag", "contiguous"),
        "cu_seqlens": (None, [0, 4, 12]),
    }.items():
        with pytest.raises(ValueError, match=name):
            SequenceSharding(**{"length": 12, "group": dist.group.WORLD, name: values[dist.get_rank()]}).check()
    SequenceSharding(12, dist.group.WORLD, cu_seqlens=[0, 4, 12]).check()
    assert SequenceSharding(12, None).sizes == [12]


@on_ranks(2)
def test_weights_and_options_that_differ_are_refused():
    rank, world, labels = dist.get_rank(), dist.group.WORLD, torch.zeros(1, 4).long()
    hidden, weight, sharding = torch.ones(1, 4, 2), torch.ones(3, 2), SequenceSharding(4, dist.group.WORLD)
    calls = {
        "token_weights": lambda: linear_cross_entropy(
            hidden, weight, labels, token_weights=labels + 1.0 + rank, vocab_group=world
        ),
        "mode": lambda: causal_lm_loss(
            hidden, weight, labels, mode=["token_sum", "sample_mean"][rank], vocab_group=world
        ),
        "denominator": lambda: causal_lm_loss(
            hidden, weight, labels, mode="token_sum", denominator=1 + rank, vocab_group=world
        ),
        "z_loss": lambda: causal_lm_loss(hidden[:, :2], weight, labels, sharding=sharding, z_loss=rank),
        "gradient_scale": lambda: causal_lm_loss(
            hidden[:, :2], weight, labels, sharding=sharding, gradient_scale=1 + rank
        ),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()
