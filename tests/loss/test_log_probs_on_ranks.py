"""`linear_log_probs`, metrics and class weights with a sharded head and with context parallelism."""

import pytest
import torch
import torch.distributed as dist

from pymmperf import SequenceSharding, linear_cross_entropy, linear_log_probs
from tests.support.grid import mixed_backends
from tests.support.loss_reference import EVERY_OPTION, exact_log_probs, loss_and_gradients, problem, stacked
from tests.support.parallel_reference import assert_close
from tests.support.ranks import on_ranks
from tests.support.sharded_head import assert_equals_the_whole_head, own_rows

OPTIONS = {"temperature": 0.7, "softcap": 6.0}


@on_ranks(2, 4)
def test_a_sharded_head():
    for turn, options in enumerate(({}, OPTIONS, {})):
        hidden, weight, bias, labels = problem(dtype=torch.float64)
        if turn == 2:
            bias.data[30:], labels[labels >= 30] = -torch.inf, -100
        rows, upstream = own_rows(), torch.randn(2, 3, 7)
        sharded = {"vocab_group": dist.group.WORLD, "workspace_bytes": 9000 << dist.get_rank(), **options}
        with mixed_backends(turn):
            own = hidden, weight[rows], bias[rows], labels, upstream
            actual = loss_and_gradients(stacked(linear_log_probs), *own, **sharded)
            _, metrics = linear_log_probs(hidden, weight[rows], labels, bias=bias[rows], return_metrics=True, **sharded)
        values, of_hidden, of_weight, of_bias = exact_log_probs(hidden, weight, bias, labels, upstream, **options)
        assert_close(actual, [values, of_hidden, of_weight[rows], of_bias[rows]], 1e-10)
        whole = linear_log_probs(hidden, weight, labels, bias=bias, return_metrics=True, **options)[1]
        torch.testing.assert_close(tuple(metrics), tuple(whole))


@on_ranks(2, 4)
def test_class_weights_and_low_memory_with_a_sharded_head():
    *operands, labels = problem(dtype=torch.float64)
    for turn, options in enumerate(({}, EVERY_OPTION)):
        with mixed_backends(turn):
            weighted = options | {"class_weights": torch.rand(53).double()}
            assert_equals_the_whole_head(operands, labels, own_rows(), 1e-10, 28_000, **weighted)
            assert_equals_the_whole_head(operands, labels, own_rows(), 1e-10, 28_000, low_memory=True, **weighted)
    hidden, weight, group = operands[0], operands[1][own_rows()], dist.group.WORLD
    with pytest.raises(ValueError, match="need the same class_weights"):
        linear_cross_entropy(hidden, weight, labels, vocab_group=group, class_weights=torch.ones(53) * dist.get_rank())
    with pytest.raises(ValueError, match="with_entropy is False on rank 0"):
        linear_cross_entropy(hidden, weight, labels, vocab_group=group, return_metrics=dist.get_rank() == 1)
    factor = weight.new_ones(len(weight), 1 + dist.get_rank())
    wider = torch.nn.functional.pad(hidden, (0, factor.shape[1]))
    with pytest.raises(ValueError, match="the width of hidden"):
        linear_cross_entropy(wider, weight, labels, bias=factor, vocab_group=group)


@on_ranks(2, 4)
def test_context_parallelism():
    for turn, (order, unlabelled) in enumerate((("contiguous", 9), ("zigzag", 0), ("contiguous", 12), ("zigzag", 13))):
        hidden, weight, bias, labels = problem((2, 13), dtype=torch.float64)
        labels[:, :unlabelled], upstream = -100, torch.randn(2, 2, 13)
        sharding = SequenceSharding(13, dist.group.WORLD, order=order)

        def of_shard(hidden, *args, sharding=sharding, **options):
            return linear_log_probs(sharding.split(hidden), *args, sharding=sharding, **options)

        with mixed_backends(turn):
            values, *gradients = loss_and_gradients(
                stacked(of_shard), hidden, weight, bias, labels, upstream, **OPTIONS
            )
            metrics = of_shard(hidden, weight, labels, return_metrics=True)[1]
        for gradient in gradients:
            dist.all_reduce(gradient.div_(dist.get_world_size()))
        assert_close([values, *gradients], exact_log_probs(hidden, weight, bias, labels, upstream, **OPTIONS), 1e-10)
        torch.testing.assert_close(
            tuple(metrics), tuple(linear_log_probs(hidden, weight, labels, return_metrics=True)[1])
        )
    with pytest.raises(IndexError, match=r"labels\[0, 0\] = 53"):
        of_shard(hidden, weight, labels + 153)
    with pytest.raises(ValueError, match="temperature must be positive"):
        of_shard(hidden, weight, labels, temperature=dist.get_rank())
