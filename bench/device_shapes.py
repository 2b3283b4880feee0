"""The shapes that an accelerator is measured on. All tensors are bf16. This module does not import torch."""

from typing import NamedTuple

import numpy as np

WORLD_SIZE = 4
"""Of the zigzag operations."""


class CopyShape(NamedTuple):
    operation: str
    """A key of `bench.segments.OPERATIONS`."""
    rows: int
    """That are copied; padding comes on top."""
    width: int
    runs: int | None = None
    """Their lengths are `run_lengths(rows, runs)`. The zigzag operations have their own equal blocks."""

    @property
    def name(self) -> str:
        return f"{self.operation} {self.rows}x{self.width}" + (f" in {self.runs} runs" if self.runs else "")


class LossShape(NamedTuple):
    tokens: int
    width: int
    vocabulary: int
    ignored: float

    @property
    def name(self) -> str:
        return f"loss bf16 {self.tokens}x{self.width}x{self.vocabulary} {self.ignored:.0%} ignored"


class StepShape(NamedTuple):
    """A Qwen2.5-VL and its micro-batches."""

    name: str
    text: dict[str, int]
    vision: dict[str, int]
    micro_batch: int
    steps: int


class Shapes(NamedTuple):
    ceiling_copy_bytes: int
    ceiling_product_size: int
    copies: list[CopyShape]
    losses: list[LossShape]
    exchanges: list[tuple[int, int]]
    """The mean rows of a rank, and their width."""
    step: StepShape


def run_lengths(rows: int, runs: int) -> list[int]:
    return np.random.default_rng(0).multinomial(rows, np.random.default_rng(1).dirichlet([8] * runs)).tolist()


def _every_operation(rows: int, width: int, runs: int) -> list[CopyShape]:
    uneven = [CopyShape(name, rows, width, runs) for name in ("take_segments", "pad_segments", "unpad_segments")]
    return [*uneven, CopyShape("zigzag_shard", rows, width), CopyShape("zigzag_restore scaled", rows, width)]


# The widths and vocabularies are those of Qwen2.5-VL-7B, of its image patches, and of Qwen2.5-0.5B.
FULL = Shapes(
    ceiling_copy_bytes=1 << 30,
    ceiling_product_size=8192,
    copies=[
        *_every_operation(65_536, 3584, 32),  # 448 MiB: beyond any cache.
        CopyShape("take_segments", 4096, 3584, 32),  # 28 MiB, where the host's share of a call shows.
        CopyShape("take_segments", 262_144, 1176, 256),  # Rows that are no multiple of 32 bytes.
        CopyShape("take_segments", 65_536, 3584, 4096),
    ],
    losses=[
        LossShape(16_384, 3584, 152_064, 0.0),
        LossShape(16_384, 3584, 152_064, 0.7),
        LossShape(4096, 896, 151_936, 0.0),
    ],
    exchanges=[(1024, 3584), (16_384, 3584)],
    # A quarter of the layers, blocks and vocabulary keeps the real shares of work, and fits any card three times.
    step=StepShape(
        "Qwen2.5-VL-3B at a quarter of its depth and vocabulary",
        text={"hidden_size": 2048, "intermediate_size": 11_008, "num_hidden_layers": 9, "vocab_size": 37_984},
        vision={"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "depth": 8},
        micro_batch=16,
        steps=4,
    ),
)

SMOKE = Shapes(
    ceiling_copy_bytes=1 << 16,
    ceiling_product_size=64,
    copies=_every_operation(32, 24, 4),
    losses=[LossShape(10, 32, 384, 0.0), LossShape(10, 32, 384, 0.7)],
    exchanges=[(64, 24)],
    step=StepShape(
        "a toy",
        text={"hidden_size": 256, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 1088},
        vision={"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 2},
        micro_batch=2,
        steps=1,
    ),
)
