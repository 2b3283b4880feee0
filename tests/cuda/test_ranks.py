"""The distributed features on GPUs over NCCL, else on the CPU over gloo, against one process on the host."""

import copy
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import pymmperf
from pymmperf import SequenceSharding, causal_lm_loss, linear_cross_entropy, ragged_all_gather, ragged_split
from pymmperf.distributed.exchange import ExchangePlan
from tests.cuda.on_device import (
    assert_follows_one_process,
    assert_same_gradients_and_step,
    from_device,
    mesh_of_all_ranks,
    moved,
    neighbours,
)
from tests.support import sequence_model, toy_model
from tests.support.helpers import assert_same_bits
from tests.support.loss_reference import exact, loss_and_gradients, problem
from tests.support.parallel_reference import assert_close, averaged, samples_of, step_loss
from tests.support.ranks import counted_collectives, on_ranks
from tests.support.toy_layouts import laid_out, modules_and_layouts
from tests.support.toy_model import LARGE, SMALL, balanced
from tests.support.toy_samples import FILL, TOKEN_IDS, Net, assert_same, collate, numbers_by_rank
from tests.support.training import ddp


@on_ranks(2, 4, device=True)
def test_ragged_gather_and_split_with_an_empty_rank(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shapes = [(0, 0), (3, 2), (1, 5), (2, 1)][:ranks]
    for dtype in (torch.int16, torch.bool, torch.bfloat16, torch.float64):  # NCCL has no int16.
        parts = [(torch.rand(shape) * 9).to(dtype).requires_grad_(dtype == torch.float64) for shape in shapes]
        width, own = max(shape[1] for shape in shapes), moved(parts[rank], device)
        expected = torch.cat([F.pad(x, (0, width - x.shape[1]), value=1) for x in parts])
        joined, lengths, widths = ragged_all_gather(own, pad_dim=1, fill=1)
        assert_same_bits(from_device(joined, device), expected)
        assert_same_bits(from_device(ragged_split(joined, lengths, pad_dim=1, widths=widths), device), parts[rank])
    upstream = torch.randn(ranks, *expected.shape).double()
    found = torch.autograd.grad(joined, own, upstream[rank].to(device))
    torch.testing.assert_close(from_device(found, device), torch.autograd.grad(expected, parts[rank], upstream.sum(0)))

    whole = moved(expected, device)
    piece = ragged_split(whole, lengths, gradient="gather")
    (found,) = torch.autograd.grad(piece.square().sum(), whole)
    torch.testing.assert_close(from_device(found, device), 2 * expected)
    from_none = ragged_all_gather(whole.detach() if rank else None).tensor
    assert torch.equal(from_device(from_none, device), expected.repeat(ranks - 1, 1))


@on_ranks(2, 4, device=True)
def test_an_exchange_from_one_rank_and_back_with_gradients(device):
    rank, ranks, lengths = dist.get_rank(), dist.get_world_size(), [3, 0, 2, 5, 1]
    destinations = [item % ranks for item in range(len(lengths))]
    plan, whole = ExchangePlan([0] * len(lengths), destinations, dist.group.WORLD), torch.randn(sum(lengths), 3)
    own = whole[: 0 if rank else None]
    x = own.to(device).requires_grad_()
    arrived, tags = plan.dispatch([x, own.to(device, torch.int16)], [lengths] * 2)
    expected = torch.cat(whole.split(lengths)[rank::ranks])
    torch.testing.assert_close(from_device((arrived, tags), device), (expected, expected.to(torch.int16)))

    (back,) = plan.combine([arrived.sin() * (rank + 1)], [lengths])
    gain = (torch.tensor(destinations) + 1).repeat_interleave(torch.tensor(lengths))[: len(own), None]
    found = back, *torch.autograd.grad(back.sum(), x)
    torch.testing.assert_close(from_device(found, device), (own.sin() * gain, own.cos() * gain))


def attend_on_any_device(x):
    x = x + torch.arange(len(x))[:, None].sin().to(x.device)
    return (x @ x.T / toy_model.WIDTH).softmax(1) @ x


def train_toy_model(model, wrapped, replica, replicas):
    """Only the last replica has items, then none has, then the first has most."""
    many, few = ([LARGE, SMALL, (3, 4, 2), LARGE], [9, 4, 6]), ([SMALL], [3])
    contents = [[()] * (replicas - 1) + [many], [()] * replicas, [many] + [few] * (replicas - 1)]
    steps = [[toy_model.make_batch(9 * i + j, *each) for j, each in enumerate(step)] for i, step in enumerate(contents)]
    with mock.patch.object(toy_model, "attend", attend_on_any_device):
        assert_follows_one_process(model, wrapped, toy_model.one_process_model(), steps, replica, 1e-9)
    assert model.images.total.items_moved > 0 and model.audio.total.items_moved > 0


@on_ranks(2, 4, device=True)
def test_balanced_encoders_under_ddp(device):
    model = balanced(toy_model.Model().to(device))
    train_toy_model(model, ddp(model), dist.get_rank(), dist.get_world_size())


@on_ranks(2, device=True)
def test_balanced_encoders_under_fsdp2(device):
    model, mesh = toy_model.Model().to(device), mesh_of_all_ranks(device)
    for unit in (model.image_encoder.block, model.image_encoder, model.audio_encoder.block, model.decoder, model):
        fully_shard(unit, mesh=mesh)
    train_toy_model(balanced(model), model, dist.get_rank(), 2)


@on_ranks(4, device=True)
def test_four_encoder_replicas_serve_two_decoder_replicas(device):
    model, layouts = laid_out({}, {}, {"tp": 2}, model=toy_model.Model().to(device))
    for module, layout in modules_and_layouts(model, layouts):
        assert layout.mesh.device_type == device.type
        fully_shard(module, mesh=layout.mesh["dp"])
    train_toy_model(model, model, layouts.decoder.rank("dp"), 2)


@on_ranks(2, device=True)
def test_one_ranks_fault_raises_on_all_and_leaves_the_group_usable(device):
    is_faulty, model = dist.get_rank() == 1, balanced(toy_model.Model().to(device))
    batch = moved(toy_model.make_batch(0, [LARGE, SMALL]), device)
    with pytest.raises(ValueError, match=r"rank 1 .* pixels has shape \[35, 6\], but its items have 36 rows"):
        model.image_encoder(batch["pixels"][int(is_faulty) :], batch["grid"])
    # On a GPU, a label that reached a kernel could end the process.
    hidden, weight, _, labels = moved(problem(ignored=0), device)
    with pytest.raises(IndexError, match=r"rank 1 .* outside the vocabulary"):
        causal_lm_loss(hidden, weight, labels + 53 * is_faulty, mode="token_mean")
    if device.type != "cpu":
        with pytest.raises(ValueError, match=r"on cuda on rank 0 .* on cpu on rank 1"):
            ragged_all_gather(labels.cpu() if is_faulty else labels)
    train_toy_model(model, ddp(model), dist.get_rank(), 2)


def train_on_balanced_samples(device, loaded_on, prefetch):
    numbers, model, reference, steps = numbers_by_rank([[2] * 6] * 2), Net().to(device), Net(), 0
    wrapped, loader = ddp(model), (moved(collate(batch), loaded_on) for batch in numbers[dist.get_rank()])
    options = {"batches_per_step": 2, "micro_batch_size": 1, "token_ids": TOKEN_IDS, "fill": FILL}
    balancer = pymmperf.balance_samples(loader, prefetch=prefetch, **options)
    for batch in balancer:
        arrived = from_device(batch, loaded_on)
        assert_same(arrived, collate([numbers[rank][index // 2][index % 2] for rank, index in balancer.origins]))
        inputs = {name: batch.get(name, torch.empty(0, 3)) for name in ("input_ids", "labels", "pixel_values")}
        wrapped(**moved(inputs, device)).backward()
        if balancer.ends_step:
            in_step = [n for batches in numbers for batch in batches[2 * steps : 2 * steps + 2] for n in batch]
            (reference(**collate(in_step)) / 2).backward()
            assert_same_gradients_and_step(model, reference, 1e-4)
            steps += 1
    assert steps == 3 and balancer.total.items_moved > 0


@on_ranks(2, device=True)
def test_samples_are_balanced_on_the_host(device):
    train_on_balanced_samples(device, torch.device("cpu"), prefetch=0)


@on_ranks(2, device=True)
def test_samples_are_prefetched_and_balanced_on_the_device(device):
    train_on_balanced_samples(device, device, prefetch=2)


@on_ranks(2, device=True)
def test_the_loss_of_a_sharded_sequence_with_and_without_resharding(device):
    hidden, weight, bias, labels = problem((2, 13))
    labels[:, :8] = -100  # The first contiguous shard has no label.
    for order, head in product(("contiguous", "zigzag"), ("resharded", "fused", "logits")):
        mode = "sqrt_weighted" if order == "zigzag" else "sample_mean"
        expected = step_loss(mode, [[samples_of(hidden.double(), weight.double(), labels, bias=bias.double())]])
        own, sharding = moved((hidden, weight, bias), device), SequenceSharding(13, dist.group.WORLD, order=order)
        shard, options = sharding.split(own[0]), {"mode": mode, "sharding": sharding, "reshard": head == "resharded"}
        with counted_collectives() as counts:
            if head == "logits":
                losses = causal_lm_loss(F.linear(shard, *own[1:]), None, labels.to(device), **options)
            else:
                losses = causal_lm_loss(shard, own[1], labels.to(device), bias=own[2], **options)
        found = from_device(averaged([*losses, *torch.autograd.grad(losses[0], own)]), device)
        assert_close(found, [expected] * 2 + [*torch.autograd.grad(expected, (hidden, weight, bias))], 1e-5, options)
        assert order == "zigzag" or counts["all_to_all"] == (head == "resharded")


@on_ranks(2, device=True)
def test_a_head_sharded_along_the_vocabulary(device):
    rows = [slice(0, 40), slice(40, 53)][dist.get_rank()]
    sharded = {"vocab_group": dist.group.WORLD, "workspace_bytes": 28_000}
    every_option = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}
    for dtype, tolerance, options in ((torch.float32, 2e-5, every_option), (torch.bfloat16, 2e-2, {})):
        hidden, weight, bias, labels = problem(dtype=dtype)
        own = moved((hidden, weight[rows], bias[rows], labels), device)
        found = loss_and_gradients(linear_cross_entropy, *own, **sharded, **options)
        loss, of_hidden, of_weight, of_bias = exact(hidden, weight, bias, labels, **options)
        assert_close(from_device(found, device), [loss, of_hidden, of_weight[rows], of_bias[rows]], tolerance, dtype)


class UlyssesModel(sequence_model.Model):
    def forward(self, ids, labels, cu_seqlens, order, **options):
        sharding = SequenceSharding(ids.shape[1], neighbours(), order=order, cu_seqlens=cu_seqlens)
        shard = pymmperf.shard_batch({"inputs_embeds": self.embedding(ids)}, sharding)
        blocks = [torch.ones(n, n).tril() for n in torch.tensor(cu_seqlens).diff().tolist()]
        mask = torch.block_diag(*blocks).bool().to(ids.device)

        def attend(*heads):
            return F.scaled_dot_product_attention(*heads, attn_mask=mask, enable_gqa=True)

        hidden = self.states(
            shard["inputs_embeds"], shard["position_ids"], lambda *x: pymmperf.ulysses_attention(attend, *x, sharding)
        )
        return causal_lm_loss(hidden, self.embedding.weight, labels, sharding=sharding, **options)


@on_ranks(2, 4, device=True)
def test_ulysses_on_packed_documents_with_a_token_mean_over_the_step(device):
    for order in ("contiguous", "zigzag"):
        reference = UlyssesModel().double()
        model = copy.deepcopy(reference).to(device)
        wrapped = ddp(model)
        for _ in range(3):
            replicas = [
                [sequence_model.random_micro_batch() for _ in range(2)] for _ in range(dist.get_world_size() // 2)
            ]
            own, logged = moved(replicas[dist.get_rank() // 2], device), 0
            _, labels, bounds = map(list, zip(*own, strict=True))
            denominator = pymmperf.loss_denominator(labels, mode="token_mean", cu_seqlens=bounds)
            for batch in own:
                loss, part = wrapped(*batch, order, mode="token_mean", denominator=denominator)
                loss.backward()
                logged += part
            expected = step_loss("token_mean", [[reference.samples(*batch) for batch in each] for each in replicas])
            expected.backward()
            assert_close(from_device(averaged([logged]), device), [expected], 1e-9)
            assert_same_gradients_and_step(model, reference, 1e-9)
