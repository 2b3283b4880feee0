"""What the chunk loop needs when other ranks hold the rest of the vocabulary. The caller brings the collectives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.ops.cross_entropy.kernels import FAR_BELOW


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


def statistics_of_nothing(rows: int, with_entropy: bool, like: Tensor) -> Tensor:
    """Return neutral softmax statistics for an empty vocabulary shard."""
    statistics = like.new_zeros(rows, 4 + with_entropy)
    statistics[:, 0] = torch.finfo(like.dtype).min
    return statistics


def combine_statistics(by_shard: Tensor) -> Tensor:
    """From [shards, rows, 4 or 5] to those of the whole vocabulary."""
    peaks, sum_exps, target_logits, logit_totals, *moments = by_shard.unbind(2)
    row_max = peaks.amax(0)
    drops = (peaks - row_max).clamp(min=FAR_BELOW)
    shrinks = drops.exp()
    columns = [row_max, (sum_exps * shrinks).sum(0), target_logits.sum(0), logit_totals.sum(0)]
    return torch.stack([*columns, *[((x + sum_exps * drops) * shrinks).sum(0) for x in moments]], dim=1)
