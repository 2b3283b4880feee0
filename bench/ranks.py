"""Timing a case on several gloo ranks of one thread each. A sample is the time of the slowest rank."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import pymmperf
from bench.harness import Case, measure


@dataclass(frozen=True)
class OnRanks:
    make_case: Callable[[], Case]
    """Called on every rank, so it must be picklable: a function of a module, or a `partial` of one."""
    world_size: int = 2

    def measure(self, title: str, rounds: int | None) -> dict[str, Any]:
        result = run_on_ranks(partial(_measure, self.make_case, title, rounds), self.world_size)[0]
        return {**result, "ranks": self.world_size}


def run_on_ranks(function: Callable[[], Any], world_size: int, start_method: str = "spawn") -> list[Any]:
    """What `function` returns on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_run_rank, (function, world_size, folder), world_size, start_method=start_method)
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(world_size)]


def _measure(make_case: Callable[[], Case], title: str, rounds: int | None) -> dict[str, Any]:
    return measure(title, make_case(), rounds)


def _run_rank(rank: int, function: Callable[[], Any], world_size: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    pymmperf.set_backend("native")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), world_size, rank)
    Path(folder, f"result-{rank}").write_bytes(pickle.dumps(function()))
    dist.barrier()
    dist.destroy_process_group()
