"""A small transformer trained with every piece at once, under real DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from pymmperf import (
    SequenceSharding,
    loss_denominator,
    ulysses_attention,
)
from tests.support.grid import grid, mixed_backends
from tests.support.parallel_reference import assert_close, averaged, document_attention, step_loss
from tests.support.ranks import on_ranks
from tests.support.sequence_model import Model, random_micro_batch

STEPS, MICRO_BATCHES = 3, 2


def assert_trains_like_one_process(wrap, mode, order, cp_size=2):
    mesh, reference = grid(cp_size), Model().double()
    cp_group = None if cp_size == dist.get_world_size() else mesh["inner"]  # None is also DDP's own group.
    model = wrap(copy.deepcopy(reference))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in (model, reference)]
    for step in range(STEPS):
        replicas = [[random_micro_batch() for _ in range(MICRO_BATCHES)] for _ in range(mesh.size(0))]
        own, logged = replicas[mesh.get_local_rank("outer")], 0
        denominator = loss_denominator([y for _, y, _ in own], mode=mode, cu_seqlens=[c for _, _, c in own])
        for batch in own:
            with mixed_backends(step):
                loss, part = model(*batch, cp_group, order, mode=mode, denominator=denominator)
            loss.backward()
            logged += part
        expected = step_loss(mode, [[reference.samples(*batch) for batch in replica] for replica in replicas], True)
        expected.backward()
        gradients = [p.grad.full_tensor() if hasattr(p, "full_tensor") else p.grad for p in model.parameters()]
        assert_close([*averaged([logged]), *gradients], [expected, *(p.grad for p in reference.parameters())], 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@on_ranks(4)
def test_ddp_follows_one_process():
    for options in [("sample_mean", "zigzag", 2), ("token_mean", "contiguous", 4)]:
        assert_trains_like_one_process(lambda model: DistributedDataParallel(model, bucket_cap_mb=1e-4), *options)


@on_ranks(4)
def test_fsdp2_follows_one_process():
    def wrap(model):
        mesh = grid(dist.get_world_size())["inner"]
        fully_shard(model.projection, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_trains_like_one_process(wrap, "sqrt_weighted", "zigzag")


@on_ranks(4)
def test_ulysses_under_activation_checkpointing():
    sharding = SequenceSharding(7, dist.group.WORLD, order="zigzag")
    shard = sharding.split(torch.randn(1, 4, 7, 3), dim=2).requires_grad_()

    def layer(x):
        return ulysses_attention(document_attention(7), x.sin(), x[:, :2].cos(), x[:, 2:], sharding)

    expected = torch.autograd.grad(layer(shard).square().sum(), shard)
    actual = torch.autograd.grad(checkpoint(layer, shard, use_reentrant=False).square().sum(), shard)
    assert_close(actual, expected, 1e-6)
