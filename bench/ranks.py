"""Timing a case on several gloo ranks of one thread each. A sample is the time of the slowest rank."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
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
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(_run_rank, (self, title, rounds, folder), self.world_size)
            return {**json.loads(Path(folder, "result.json").read_text()), "ranks": self.world_size}


def _run_rank(rank: int, job: OnRanks, title: str, rounds: int | None, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    pymmperf.set_backend("native")
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), job.world_size, rank)
    result = measure(title, job.make_case(), rounds)
    if rank == 0:
        Path(folder, "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()
