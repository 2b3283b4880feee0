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
    max_chunk_rows: int
    """The same on all ranks, so that their chunks are."""
    gather: Callable[[Tensor], Tensor]
    """Stacks every shard's tensor."""
    sum_: Callable[[Tensor], object]
    """Adds up every shard's tensor in place."""


def statistics_of_nothing(rows: int, like: Tensor) -> Tensor:
    """Return neutral softmax statistics for an empty vocabulary shard."""
    statistics = like.new_zeros(rows, 4)
    statistics[:, 0] = torch.finfo(like.dtype).min
    return statistics


def combine_statistics(by_shard: Tensor) -> Tensor:
    """From [shards, rows, 4] to the [rows, 4] of the whole vocabulary."""
    peaks, sum_exps, target_logits, logit_totals = by_shard.unbind(2)
    row_max = peaks.amax(0)
    sum_exp = (sum_exps * (peaks - row_max).exp()).sum(0)
    return torch.stack([row_max, sum_exp, target_logits.sum(0), logit_totals.sum(0)], dim=1)
