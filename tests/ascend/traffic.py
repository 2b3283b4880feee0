"""Bytes through global memory on the benchmark's shapes, as counted by the model. These are not timings.

`python -m tests.ascend.traffic` prints the table of docs/ascend.md; it needs the stand-in's set_env.sh.
"""

import math
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import pymmperf
from bench.device_shapes import FULL
from bench.segments import OPERATIONS
from pymmperf.ops.cross_entropy.tokens import CountedTokens
from pymmperf.ops.segments import fallback
from tests.ascend.programs import CHIPS, Program, run


class Traffic(NamedTuple):
    over_least: float
    """Bytes that transfers move, over the least that the work needs."""
    scalar_share: float
    """Bytes of tables, labels and factors that the scalar pipe reads, over that least."""
    spread: float
    """The busiest core's bytes over the mean of all the chip's cores, in the most uneven launch."""


def by_core(program, chip, *words):
    """[cores, 3]: read, written, and read by the scalar pipe."""
    result = run(program, *chip, given=" ".join(map(str, words)))
    assert result.returncode == 0, result.stderr
    return np.loadtxt(result.stdout.splitlines(), dtype=np.int64)


def summary(launches, least_bytes):
    """Of (how often, bytes by core) pairs."""
    totals = sum(times * cores.sum(0) for times, cores in launches)
    spread = max(cores.sum(1).max() / cores.sum(1).mean() for _, cores in launches)
    return Traffic(totals[:2].sum() / least_bytes, totals[2] / least_bytes, spread)


def copy_traffic(program, chip, shape):
    """The least is one read of each run and one write of the whole target."""
    x = torch.empty(shape.rows, shape.width, dtype=torch.bfloat16, device="meta")
    with pymmperf.use_backend("python"), mock.patch.object(fallback, "copy_segments") as kernel:
        OPERATIONS[shape.operation](x, *filter(None, [shape.runs]))[0]()
    source, table, _, _, row_shape, _, scale = kernel.call_args.args
    rows, row_bytes = math.prod(row_shape), shape.width * 2
    words = scale, source.numel() // shape.width, rows, row_bytes, len(table), *table.flatten().tolist()
    return summary([(1, by_core(program, chip, "copy", *words))], (shape.rows + rows) * row_bytes)


@cache
def chunk_sizes(shape):
    """Those that the loss chooses on an NPU, by how often it does."""
    hidden = torch.empty(shape.tokens, shape.width, dtype=torch.bfloat16, device="npu")
    weight = torch.empty(shape.vocabulary, shape.width, dtype=torch.bfloat16, device="npu")
    labels = (torch.arange(shape.tokens) < round(shape.ignored * shape.tokens)) * -100
    with pymmperf.use_backend("native"), mock.patch.object(CountedTokens, "chunks", return_value=[]) as split:
        pymmperf.linear_cross_entropy(hidden, weight, labels.npu())
    (size,), labelled = split.call_args.args, int((labels == 0).sum())
    return Counter(min(size, labelled - start) for start in range(0, labelled, size))


def loss_traffic(program, chip, shape):
    """The least is two reads and one write of each logit, and a write of each row's four statistics."""
    sizes = chunk_sizes(shape)
    launches = [
        (times, by_core(program, chip, kernel, rows, shape.vocabulary))
        for rows, times in sizes.items()
        for kernel in ("statistics", "gradient")
    ]
    return summary(launches, sum(sizes.elements()) * (3 * 2 * shape.vocabulary + 4 * 4))


def worst(program, chip):
    """Over the benchmark's copies, and over its losses."""
    copies = [copy_traffic(program, chip, shape) for shape in FULL.copies]
    losses = [loss_traffic(program, chip, shape) for shape in FULL.losses]
    return [Traffic(*np.max(found, axis=0)) for found in (copies, losses)]


def table_row(name, copies, losses):
    return f"| {name} | {copies.over_least:.3f} | {copies.spread:.3f} | {losses.over_least:.3f} | {losses.spread:.3f} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        counts = Program("counts", Path(folder), ["-O2"]).path
        print("\n".join(table_row(name, *worst(counts, chip)) for name, chip in CHIPS.items()))
