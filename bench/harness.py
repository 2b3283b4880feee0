"""Timing several implementations of one piece of work, interleaved so that all see the same machine."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

import pymmperf
from pymmperf._utils.peak_memory import PeakMemory


@dataclass
class Case:
    contenders: dict[str, Callable[[], object]]
    """The one named "fallback" runs on the Python back end."""
    baseline: str
    """The contender that the ratios refer to."""
    rounds: int
    facts: dict[str, Any] = field(default_factory=dict)
    """Further measurements, such as a plan's quality."""


def on_both_backends(run: Callable[[], object]) -> dict[str, Callable[[], object]]:
    return {"native": run, "fallback": run}


class MeanOverRanks(NamedTuple):
    """A contender without collectives, whose time is the ranks' mean: what a perfect balance would reach."""

    run: Callable[[], object]

    def __call__(self) -> object:
        return self.run()


def seconds_per_call(run: Callable[[], object], calls: int = 1) -> float:
    """On ranks, they start together, and all get the slowest one's time."""
    gc.disable()
    try:
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    finally:
        gc.enable()
    if isinstance(run, MeanOverRanks):
        dist.all_reduce(seconds.div_(dist.get_world_size()))
    elif dist.is_initialized():
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


class Meter(NamedTuple):
    """How time and memory are read. The defaults are the host's."""

    seconds_per_call: Callable[[Callable[[], object], int], float] = seconds_per_call
    peak_memory: Callable[[], AbstractContextManager[Any]] = PeakMemory
    shortest_sample_seconds: float = 0.02


_HOST = Meter()


def _backend_for(name: str) -> str:
    return "python" if name == "fallback" else "native"


def measure(title: str, case: Case, rounds: int | None, meter: Meter = _HOST) -> dict[str, Any]:
    """Each round runs every contender, in a new order. A ratio is the median of the rounds' own ratios."""
    rounds = rounds or case.rounds
    names = list(case.contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    calls, peaks = {}, {}
    shuffle = np.random.default_rng(0).permutation
    is_quiet = dist.is_initialized() and dist.get_rank() > 0
    with tqdm(total=(rounds + 1) * len(names), desc=title, leave=False, mininterval=1, disable=is_quiet) as progress:
        for name, run in case.contenders.items():
            with pymmperf.use_backend(_backend_for(name)):
                run()  # Compiles and warms up.
                with meter.peak_memory() as memory:
                    seconds = meter.seconds_per_call(run, 1)
                peaks[name] = memory.rise
                if seconds < meter.shortest_sample_seconds:
                    seconds = meter.seconds_per_call(run, 3)
                calls[name] = max(1, int(meter.shortest_sample_seconds / seconds))
            progress.update()
        for _ in range(rounds):
            for name in shuffle(names).tolist():
                with pymmperf.use_backend(_backend_for(name)):
                    samples[name].append(meter.seconds_per_call(case.contenders[name], calls[name]))
                progress.update()

    def summary(name: str) -> dict[str, Any]:
        own = samples[name]
        ratios = [seconds / base for seconds, base in zip(own, samples[case.baseline], strict=True)]
        return {
            "name": name,
            "median_seconds": statistics.median(own),
            "ratio_to_baseline": statistics.median(ratios),
            "ratio_quartiles": np.quantile(ratios, [0.25, 0.75]).tolist(),
            "peak_bytes": peaks[name],
            "samples_seconds": own,
        }

    return {"name": title, "baseline": case.baseline, "facts": case.facts, "contenders": list(map(summary, names))}
