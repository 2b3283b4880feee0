"""The loss modes and the sequence orders, written the obvious way, one sample and one token at a time."""

import math
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.loss_reference import plain_loss

MODES = ("micro_batch_mean", "sample_mean", "token_sum", "token_mean", "sqrt_weighted")


def samples_of(hidden, weight, labels, cu_seqlens=None, ignore_index=-100, **options):
    """For each sample of a [rows, tokens] batch: summed loss, labels after shifting, labels before."""
    samples = []
    for states, row in zip(hidden, labels, strict=True):
        for start, end in pairwise(cu_seqlens or [0, len(row)]):
            if end > start + 1:  # A document of one token predicts nothing, and is not a sample.
                targets = row[start + 1 : end]
                loss = plain_loss(
                    states[start : end - 1], weight, targets, reduction="sum", ignore_index=ignore_index, **options
                )
                samples.append((loss, *(int((x != ignore_index).sum()) for x in (targets, row[start:end]))))
    return samples


def step_loss(mode, replicas, one_denominator=False):
    """The loss that averaging should give. `replicas` has a list of micro-batches of samples for each replica."""
    batches = [batch for replica in replicas for batch in replica]
    samples = [sample for batch in batches for sample in batch]
    if mode == "token_sum":
        return sum(loss for loss, _, _ in samples) / len(replicas)
    if mode == "micro_batch_mean":
        return sum(sum(s[0] for s in batch) / max(1, sum(s[1] for s in batch)) for batch in batches) / len(batches)
    if mode == "sample_mean":
        groups = [samples] if one_denominator else batches
        return sum(sum(loss / max(n, 1) for loss, n, _ in group) / len(group) for group in groups) / len(groups)
    weights = [1 if mode == "token_mean" else 1 / math.sqrt(max(given, 1)) for _, _, given in samples]
    pairs = list(zip(weights, samples, strict=True))
    return sum(w * s[0] for w, s in pairs) / (sum(w * s[1] for w, s in pairs) or 1)


def slices(items, parts):
    return [part.tolist() for part in torch.tensor(items, dtype=torch.long).tensor_split(parts)]


def shard_positions(length, ranks, order="contiguous", cu_seqlens=None, ulysses_size=None, pad_multiple=1, sizes=None):
    """The positions that each rank holds; -1 is padding."""
    rings = {"contiguous": 1, "zigzag": ranks, "hybrid": ranks // (ulysses_size or 1)}[order]
    by_ring = [[] for _ in range(rings)]
    for start, end in pairwise(cu_seqlens or [0, length]):
        document = list(range(start, end))
        while len(document) % pad_multiple or (rings > 1 and len(document) % (2 * rings)):
            document.append(-1)
        blocks = slices(document, 2 * rings)
        for ring, positions in enumerate(by_ring):
            positions += blocks[ring] + blocks[-1 - ring]
    if sizes is not None:
        return [part.tolist() for part in torch.tensor(by_ring[0]).split(sizes)]
    return [part for positions in by_ring for part in slices(positions, ranks // rings)]


def take_positions(x, positions, dim, fill=0):
    padding = x.new_full([*x.shape[: dim % x.dim()], 1, *x.shape[dim % x.dim() + 1 :]], fill)
    return torch.cat([padding, x], dim).index_select(dim, torch.tensor(positions, dtype=torch.long) + 1)


def averaged(tensors, group=None):
    """Over the ranks, as DDP leaves gradients."""
    flat = torch.cat([x.detach().double().flatten() for x in tensors])
    dist.all_reduce(flat, group=group)
    parts = (flat / dist.get_world_size(group)).split([x.numel() for x in tensors])
    return [part.view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def assert_close(actual, expected, tolerance=1e-10, note=""):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape, (note, index, ours.shape, theirs.shape)
        error = (ours.detach().double() - theirs.detach().double()).norm()
        assert error <= tolerance * theirs.detach().double().norm(), (note, index, ours, theirs)


def document_attention(length, cu_seqlens=None):
    documents = [torch.ones(end - start, end - start).tril() for start, end in pairwise(cu_seqlens or [0, length])]
    mask = torch.block_diag(*documents).bool()
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
