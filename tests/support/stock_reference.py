"""The truth: the stock model, running every rank's batches in one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from tests.support.helpers import gradients
from tests.support.stock_models import make_batch

# What each of two data-parallel ranks has, step by step.
MIXED = [
    [{}, {"images": 3, "clips": 3}],
    [{"images": 2, "videos": 1}, {"clips": 1}],
    [{}, {}],
    [{"clips": 2, "videos": 1}, {"images": 1}],
    [{}, {"images": 1}],
]


def ddp(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=0.001, **options)


def batches_of(name, steps):
    return [
        [make_batch(name, 2 * step + rank, **content) for rank, content in enumerate(contents)]
        for step, contents in enumerate(steps)
    ]


def assert_same_gradients(model, reference, tolerance=5e-5):
    ours, theirs = gradients(model), gradients(reference)
    assert any(gradient.any() for gradient in theirs.values())
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_follows(model, wrapped, reference, steps, *, replica=None, is_fused=True):
    """`steps` holds a batch for each data-parallel replica. Returns this rank's losses and the reference's."""
    replica = dist.get_rank() if replica is None else replica
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.02, foreach=False) for each in (model, reference)]
    curves = []
    for batches in steps:
        output = wrapped(**batches[replica])
        output.loss.backward()
        losses = torch.stack([reference(**batch).loss for batch in batches])
        losses.mean().backward()
        assert (output.logits is None) == is_fused
        torch.testing.assert_close(output.loss, losses[replica])
        assert_same_gradients(model, reference)
        curves.append([output.loss.item(), losses[replica].item()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(curves).T


def step_loss(model, micro_batches_by_rank, mode):
    """One optimiser step's loss, from the stock logits by the table in the manual. A micro-batch lists its samples."""

    def of_sample(batch):
        logits = model(**{name: x for name, x in batch.items() if name != "labels"}).logits[0]
        labels = batch["labels"][0]
        return F.cross_entropy(logits[:-1], labels[1:], reduction="sum"), (labels[1:] >= 0).sum(), (labels >= 0).sum()

    micro_batches = [[of_sample(sample) for sample in samples] for own in micro_batches_by_rank for samples in own]
    samples = [sample for samples in micro_batches for sample in samples]
    if mode == "micro_batch_mean":
        return torch.stack([sum(s for s, _, _ in each) / sum(n for _, n, _ in each) for each in micro_batches]).mean()
    if mode == "sample_mean":
        return sum(s / n for s, n, _ in samples) / len(samples)
    if mode == "token_sum":
        return sum(s for s, _, _ in samples) / len(micro_batches_by_rank)
    if mode == "token_mean":
        return sum(s for s, _, _ in samples) / sum(n for _, n, _ in samples)
    assert mode == "sqrt_weighted"
    return sum(s / m.sqrt() for s, _, m in samples) / sum(n / m.sqrt() for _, n, m in samples)


def packed(samples):
    """Text samples in one row, as transformers' flattening collator makes it."""
    row = {name: torch.cat([sample[name] for sample in samples], 1) for name in ("input_ids", "labels")}
    positions = torch.cat([torch.arange(sample["input_ids"].shape[1]) for sample in samples])[None]
    return {**row, "position_ids": positions, "use_cache": False}
