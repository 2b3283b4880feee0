"""Three steps of a small model under DDP on one rank, against plain torch in fp64. NCCL on a GPU, else gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from tests.support.helpers import gradients
from tests.support.loss_reference import assert_all_close

WIDTH, VOCABULARY, TOKENS = 16, 83, 12


class Encoder(nn.Linear):
    def forward(self, pixels, sizes):
        return super().forward(pixels).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.embed = Encoder(6, WIDTH), nn.Embedding(VOCABULARY, WIDTH)

    def states(self, pixels, sizes, ids):
        return torch.cat([self.encoder(pixels, sizes), self.embed(ids)])[None].cumsum(1).sin()

    def forward(self, pixels, sizes, ids, labels):
        sharding = pymmperf.SequenceSharding(TOKENS, dist.group.WORLD, order="zigzag")
        hidden = pymmperf.zigzag_shard(self.states(pixels, sizes, ids), rank=0, world_size=1, dim=1, scale=0.5)
        return pymmperf.causal_lm_loss(hidden, self.embed.weight, labels, mode="token_mean", sharding=sharding)[0]

    def plain(self, pixels, sizes, ids, labels):
        return F.cross_entropy(
            F.linear(0.5 * self.states(pixels, sizes, ids), self.embed.weight)[0, :-1], labels[0, 1:]
        )


@pytest.fixture
def one_rank(device):
    options = {"backend": "nccl", "device_id": device} if device.type == "cuda" else {"backend": "gloo"}
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
    yield
    dist.destroy_process_group()


def test_ddp_steps_match_plain_torch(one_rank, device):
    model = Model()
    reference = copy.deepcopy(model).double()
    spec = pymmperf.EncoderSpec(inputs={"pixels": pymmperf.Rows()}, sizes="sizes", outputs=pymmperf.Rows())
    pymmperf.balance_encoder(model.to(device).encoder, spec)
    wrapped = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (model, reference)]
    for _ in range(3):
        pixels, sizes, ids = torch.randn(5, 6), torch.tensor([2, 3]), torch.randint(VOCABULARY, (TOKENS - 5,))
        labels = torch.cat([torch.full((5,), -100), ids])[None]
        losses = (
            wrapped(*[x.to(device) for x in (pixels, sizes, ids, labels)]),
            reference.plain(pixels.double(), sizes, ids, labels),
        )
        results = []
        for loss, module, optimizer in zip(losses, (model, reference), optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            results.append([x.detach().cpu() for x in (loss, *gradients(module).values())])
            optimizer.step()
        assert_all_close(*results, 1e-4)
