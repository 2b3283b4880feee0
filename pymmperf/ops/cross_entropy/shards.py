"""What the chunk loop needs when other ranks hold the rest of the vocabulary. The caller brings the collectives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class VocabularyShard(NamedTuple):
    start: int
    """The label of this shard's first logit."""
    vocabulary: int
    """Of all shards together."""
    most_chunk_rows: int
    """The same on all ranks, so that their chunks are."""
    gather: Callable[[Tensor], Tensor]
    """Stacks every shard's tensor."""
    sum_: Callable[[Tensor], object]
    """Adds up every shard's tensor in place."""


def statistics_of_nothing(rows: int, like: Tensor) -> Tensor:
    """Of a shard with no logits, which the kernels refuse."""
    statistics = like.new_zeros(rows, 4)
    statistics[:, 0] = torch.finfo(like.dtype).min
    return statistics


def combine_statistics(by_shard: Tensor) -> Tensor:
    """From [shards, rows, 4] to the [rows, 4] of the whole vocabulary."""
    peaks, exp_totals, of_labels, logit_totals = by_shard.unbind(2)
    largest = peaks.amax(0)
    exp_total = (exp_totals * (peaks - largest).exp()).sum(0)
    return torch.stack([largest, exp_total, of_labels.sum(0), logit_totals.sum(0)], dim=1)
