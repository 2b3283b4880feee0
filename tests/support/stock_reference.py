"""The truth: the stock model, running every rank's batches in one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.stock_models import make_batch
from tests.support.training import assert_same_gradients, beside_one_process, ddp  # noqa: F401  (Tests take `ddp` from here too.)

# What each of two data-parallel ranks has, step by step.
MIXED = [
    [{}, {"images": 3, "clips": 3}],
    [{"images": 2, "videos": 1}, {"clips": 1}],
    [{}, {}],
    [{"clips": 2, "videos": 1}, {"images": 1}],
    [{}, {"images": 1}],
]


def batches_of(name, steps):
    return [
        [make_batch(name, 2 * step + rank, **content) for rank, content in enumerate(contents)]
        for step, contents in enumerate(steps)
    ]


def assert_follows(model, wrapped, reference, steps, *, replica=None, is_fused=True, tolerance=5e-5, lr=0.02):
    """`steps` holds a batch for each data-parallel replica. Returns this rank's losses and the reference's."""
    replica = dist.get_rank() if replica is None else replica
    curves = []
    for batches, losses in beside_one_process(model, reference, steps, lambda batch: reference(**batch).loss, lr):
        output = wrapped(**batches[replica])
        output.loss.backward()
        assert (output.logits is None) == is_fused
        torch.testing.assert_close(output.loss, losses[replica])
        assert_same_gradients(model, reference, tolerance)
        curves.append([output.loss.item(), losses[replica].item()])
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
