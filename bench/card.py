"""An accelerator: what it is, and reading its clock and its allocator."""

import gc
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from bench.harness import Case, Meter, measure
from pymmperf.backend import accelerators

# A simulated clock may stand still, and ratios divide by it.
_TICK_SECONDS = 1e-9
# Long enough for a card to settle at the clock rate that its power limit allows.
_SHORTEST_SAMPLE_SECONDS = 0.1


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device, self._runtime = device, torch.get_device_module(device)
        self._runtime.set_device(device)
        self.fingerprint = accelerators.accelerator(device).fingerprint(device)
        self.is_simulated = "simulated" in self.fingerprint
        self.name = self.fingerprint["SoC"] if device.type == "npu" else self._runtime.get_device_name(device)
        self.generation = self.fingerprint["generation"] if device.type == "npu" else None

    def description(self) -> dict[str, Any]:
        return {"type": self.device.type, "name": self.name, "generation": self.generation, **self.fingerprint}

    def result_file(self) -> Path:
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.generation or self.name).strip("-")
        return Path(f"bench-results-{self.device.type}-{label}.json")

    def count(self) -> int:
        """The cards of this kind that the process can see."""
        return int(self._runtime.device_count())

    def selftest(self) -> str:
        """Run `pymmperf selftest`, and return its verdict."""
        command = [sys.executable, "-m", "pymmperf", "selftest", "--device", str(self.device)]
        return "failed" if subprocess.run(command, check=False).returncode else "passed"

    def release_memory(self) -> None:
        gc.collect()
        self._runtime.empty_cache()

    def measure(self, title: str, make_case: Callable[[], Case], rounds: int | None, is_smoke: bool) -> dict[str, Any]:
        self.release_memory()
        meter = Meter(self._seconds_per_call, self._peak_memory, 0.0 if is_smoke else _SHORTEST_SAMPLE_SECONDS)
        return measure(title, make_case(), rounds or (1 if is_smoke else None), meter)

    def _seconds_per_call(self, run: Callable[[], object], calls: int) -> float:
        """On the card's clock, so it includes any time that the card waits for the host."""
        start, end = self._runtime.Event(enable_timing=True), self._runtime.Event(enable_timing=True)
        if dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=self.device))  # The ranks start together.
        self._runtime.synchronize()
        gc.disable()
        try:
            start.record()
            for _ in range(calls):
                run()
            end.record()
        finally:
            gc.enable()
        self._runtime.synchronize()
        seconds = max(start.elapsed_time(end) / 1000 / calls, _TICK_SECONDS)
        if dist.is_initialized():
            dist.all_reduce(slowest := torch.tensor([seconds], device=self.device), dist.ReduceOp.MAX)
            seconds = slowest.item()
        return seconds

    @contextmanager
    def _peak_memory(self) -> Iterator[SimpleNamespace]:
        self._runtime.synchronize()
        self._runtime.reset_peak_memory_stats()
        memory, before = SimpleNamespace(rise=0), self._runtime.memory_allocated()
        yield memory
        memory.rise = self._runtime.max_memory_allocated() - before
