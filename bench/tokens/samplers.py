"""The peers, which even out the work by choosing other batches. Each gives the steps of one epoch."""

import random
from collections.abc import Sequence

import torch
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from bench.tokens.job import Sample, Step, as_drawn, in_steps


def length_grouped(samples: Sequence[Sample], ranks: int, micro_batch: int) -> list[Step]:
    """As `Trainer` does with `train_sampling_strategy="group_by_length"`."""
    lengths = [sample.length for sample in samples]
    order = LengthGroupedSampler(micro_batch, lengths=lengths, generator=torch.Generator().manual_seed(0))
    return as_drawn([samples[index] for index in order], ranks, micro_batch)


def rebalanced(samples: Sequence[Sample], ranks: int, micro_batch: int, accumulation: int = 1) -> list[Step]:
    """Without accumulation, each step has the same samples as that of `as_drawn`."""
    lengths, size = [sample.length for sample in samples], ranks * micro_batch * accumulation
    by_rank = [BatchRebalanceSampler(lengths, size, ranks, accumulation, False, rank=rank) for rank in range(ranks)]
    return [[[samples[index] for index in batch] for batch in step] for step in zip(*by_rank, strict=True)]


def packed(samples: Sequence[Sample], ranks: int, micro_batch: int) -> list[Step]:
    """Best-fit decreasing, into shuffled rows as long as a mean micro-batch, or else as the longest sample."""
    lengths = [sample.length for sample in samples]
    row_length = max(*lengths, micro_batch * sum(lengths) // len(lengths))
    rows: list[list[Sample]] = []
    free: list[int] = []
    for sample in sorted(samples, key=lambda sample: -sample.length):
        length = sample.length
        _, row = min(((room, row) for row, room in enumerate(free) if room >= length), default=(0, len(rows)))
        if row == len(rows):
            rows.append([])
            free.append(row_length)
        rows[row].append(sample)
        free[row] -= length
    random.Random(0).shuffle(rows)
    return in_steps(rows, ranks)
