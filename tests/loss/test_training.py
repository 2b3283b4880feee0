"""A small transformer trained with every piece at once, under real DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from pymmperf import (
    SequenceSharding,
    causal_lm_loss,
    loss_denominator,
    shard_batch,
    ulysses_attention,
)
from tests.support.grid import grid, mixed_backends
from tests.support.parallel_reference import assert_close, averaged, document_attention, samples_of, step_loss
from tests.support.ranks import on_ranks

STEPS, MICRO_BATCHES, VOCABULARY = 3, 2, 17


class Model(nn.Module):
    """The embedding comes before the cut, and the head is tied to it."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(VOCABULARY, 8), nn.Embedding(16, 8)
        self.projection, self.output = nn.Linear(8, 12), nn.Linear(8, 8)

    def states(self, embeddings, positions, attend):
        x = embeddings + self.positions(positions)
        query, key, value = self.projection(x).unflatten(-1, (6, 2)).transpose(1, 2).split([4, 1, 1], dim=1)
        return x + self.output(attend(query, key, value).transpose(1, 2).flatten(2))

    def samples(self, ids, labels, cu_seqlens):
        positions = torch.cat([torch.arange(n) for n in torch.tensor(cu_seqlens).diff()])
        hidden = self.states(self.embedding(ids), positions, document_attention(ids.shape[1], cu_seqlens))
        return samples_of(hidden, self.embedding.weight, labels, cu_seqlens)

    def forward(self, ids, labels, cu_seqlens, cp_group, order, **options):
        sharding = SequenceSharding(ids.shape[1], cp_group, order=order, cu_seqlens=cu_seqlens)
        shard, attend = shard_batch({"inputs_embeds": self.embedding(ids)}, sharding), document_attention(0, cu_seqlens)
        hidden = self.states(
            shard["inputs_embeds"], shard["position_ids"], lambda *inputs: ulysses_attention(attend, *inputs, sharding)
        )
        return causal_lm_loss(hidden, self.embedding.weight, labels, sharding=sharding, **options)


def random_micro_batch():
    length = int(torch.randint(7, 16, ()))
    ids = torch.randint(VOCABULARY, (1, length))
    labels = ids.masked_fill(torch.arange(length) < torch.randint(length + 1, ()), -100)
    return ids, labels, [0, int(torch.randint(1, length, ())), length]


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
