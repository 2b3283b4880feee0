"""Uneven, padded batches for every family, and checks of `balance_tokens` against the stock model."""

from unittest import mock

import torch
import torch.nn.functional as F

from pymmperf.integrations.transformers import tokens
from tests.support.stock_models import make_batch

_FILLS = {"input_ids": 0, "labels": -100, "attention_mask": 0, "mm_token_type_ids": 0, "token_type_ids": 0}

# Each step lists the samples of four ranks. One sample is far longer than the rest, and some ranks have no media.
UNEVEN = [
    [[{"words": 1}], [{"images": 3, "videos": 1, "clips": 2, "words": 50}], [{}], [{"images": 1}, {"words": 2}]],
    [[{"words": 30}, {"images": 2}, {"words": 2}, {"words": 19}], [{}, {"words": 1}], [{"clips": 1}], [{"words": 9}]],
    [[{"words": 3}, {"words": 7}], [{"words": 70}, {}], [{"words": 1}], [{"words": 2}]],
]


def free_exchanges():
    """The tiny models do so little work for a token that moving one would never pay."""
    return mock.patch.dict(tokens.WORK_PER_BYTE, cpu=0, accelerator=0)


def collate(samples, side="right"):
    samples = [sample | {"attention_mask": torch.ones_like(sample["input_ids"])} for sample in samples]
    longest, batch = max(sample["input_ids"].shape[1] for sample in samples), {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        parts = [sample[name] for sample in samples if name in sample]
        if name in _FILLS:
            gaps = [longest - part.shape[1] for part in parts]
            sides = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
            parts = [F.pad(part, each, value=_FILLS[name]) for part, each in zip(parts, sides, strict=True)]
        batch[name] = torch.cat(parts)
    return batch


def uneven_steps(name, ranks, side="right"):
    return [
        [
            collate([make_batch(name, step + rank + row, **content) for row, content in enumerate(contents)], side)
            for rank, contents in enumerate(by_rank[:ranks])
        ]
        for step, by_rank in enumerate(UNEVEN)
    ]
