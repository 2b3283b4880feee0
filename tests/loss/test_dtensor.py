"""The head sharded along the vocabulary as a DTensor."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from pymmperf import SequenceSharding, causal_lm_loss, linear_cross_entropy
from tests.support.grid import grid, mixed_backends
from tests.support.loss_reference import EVERY_OPTION, exact, problem
from tests.support.parallel_reference import assert_close
from tests.support.ranks import on_ranks


@on_ranks(4)
def test_a_dtensor_head_needs_no_group():
    mesh = grid(dist.get_world_size())["inner"]
    for turn, placement in enumerate([None, Replicate(), Shard(1)]):
        *whole, labels = problem((2, 8), vocabulary=5, dtype=torch.float64)  # The fourth rank gets no rows.
        placements = placement, Shard(0), Shard(0) if turn else Replicate()
        hidden, weight, bias = operands = [
            x if how is None else distribute_tensor(x.detach(), mesh, [how]).requires_grad_()
            for x, how in zip(whole, placements, strict=True)
        ]
        with mixed_backends(turn):
            linear_cross_entropy(hidden, weight, labels, bias=bias, **EVERY_OPTION).backward()
        gradients = [x.grad.full_tensor() if hasattr(x, "full_tensor") else x.grad for x in operands]
        assert_close(gradients, exact(*whole, labels, **EVERY_OPTION)[1:])
        assert weight.grad.placements == weight.placements

    logits = torch.randn(2, 8, 5).double()
    loss, _ = causal_lm_loss(distribute_tensor(logits, mesh, [Shard(2)]), None, labels)
    assert_close([loss], [F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())])


@on_ranks(4)
def test_a_dtensor_that_is_not_a_vocabulary_shard_is_refused():
    hidden, weight, _, labels = problem(ignored=0)
    mesh = grid(dist.get_world_size())["inner"]
    with pytest.raises(ValueError, match="must be sharded on dim 0"):
        linear_cross_entropy(hidden, distribute_tensor(weight.detach(), mesh, [Shard(1)]), labels)
    with pytest.raises(ValueError, match="a weight that FSDP2 has sharded"):
        linear_cross_entropy(hidden, distribute_tensor(weight.detach(), mesh, [Shard(0)]), labels.roll(dist.get_rank()))
    # Context-parallel ranks do have the same labels.
    sharding, over_all = SequenceSharding(7, dist.group.WORLD), distribute_tensor(weight.detach(), mesh, [Shard(0)])
    with pytest.raises(ValueError, match=r"same shard of the sequence.* FSDP2"):
        causal_lm_loss(sharding.split(hidden), over_all, labels, sharding=sharding)
