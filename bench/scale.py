"""Each op at its usual size in this benchmark, and at ten times that."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import pymmperf
from bench import cross_entropy, image_sizes, segments
from bench.harness import Case

Work = Callable[[], object]


def _loss(times: int) -> Work:
    hidden, weight, labels = cross_entropy.random_problem(2048 * times, 896, 32_000, 0.0, torch.float32)
    operands = hidden.requires_grad_(), weight.requires_grad_()
    return lambda: torch.autograd.grad(pymmperf.linear_cross_entropy(hidden, weight, labels), operands)


def _copy(operation: str, rows: int, width: int, runs: int | None, times: int) -> Work:
    x = torch.ones(rows * times, width, dtype=torch.bfloat16)
    return segments.OPERATIONS[operation](x, *([runs * times] if runs else []))[0]


def _plan(times: int) -> Work:
    ranks = 1024 * times
    sizes = np.array([image_sizes.patches(*size) for size in image_sizes.synthetic_sizes(16 * ranks).tolist()])
    return partial(pymmperf.plan_balance, image_sizes.cost(sizes), np.arange(len(sizes)) // 16, ranks, sizes=sizes)


def _case(make_work: Callable[[int], Work], rounds: int) -> Case:
    return Case({"usual": make_work(1), "ten times": make_work(10)}, "usual", rounds)


def cases() -> Iterator[tuple[str, partial[Case]]]:
    yield "scale loss 2048x896x32000", partial(_case, _loss, 3)
    yield "scale take_segments 64 MiB", partial(_case, partial(_copy, "take_segments", 32_768, 1024, 32), 9)
    yield "scale take_segments 1024 short runs", partial(_case, partial(_copy, "take_segments", 4096, 64, 1024), 9)
    yield "scale zigzag_restore 64 MiB", partial(_case, partial(_copy, "zigzag_restore scaled", 32_768, 1024, None), 9)
    yield "scale plan_balance 1024x16", partial(_case, _plan, 9)
