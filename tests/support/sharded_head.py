"""A head that the ranks share unevenly."""

import torch.distributed as dist

from pymmperf import linear_cross_entropy
from tests.support.loss_reference import exact, loss_and_gradients
from tests.support.parallel_reference import assert_close


def own_rows(sizes=None):
    """Of a vocabulary of 53."""
    sizes = sizes or ([40, 13] if dist.get_world_size() == 2 else [30, 1, 0, 22])
    start = sum(sizes[: dist.get_rank()])
    return slice(start, start + sizes[dist.get_rank()])


def assert_equals_the_whole_head(operands, labels, rows, tolerance, budget=1 << 20, upstream=1.0, **options):
    hidden, weight, bias = operands
    sharded = {"vocab_group": dist.group.WORLD, "workspace_bytes": budget}
    actual = loss_and_gradients(
        linear_cross_entropy, hidden, weight[rows], bias[rows], labels, upstream, **sharded, **options
    )
    loss, of_hidden, of_weight, of_bias = exact(hidden, weight, bias, labels, upstream, **options)
    assert_close(actual, [loss, of_hidden, of_weight[rows], of_bias[rows]], tolerance, options)
