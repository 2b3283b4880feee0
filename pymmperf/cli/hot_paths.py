"""What `pymmperf run` says about the replaced functions that a job has called."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from pymmperf._utils.eager import run_eagerly
from pymmperf.compat import _host
from pymmperf.compat._hot_paths import HotPath
from pymmperf.compat._rebinding import Installation
from pymmperf.ops.cross_entropy.arguments import is_dtensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))


def say(text: str) -> None:
    print(f"pymmperf: {text}", file=sys.stderr, flush=True)


def _has_trained(optimizer: torch.optim.Optimizer) -> bool:
    """Loading a distributed checkpoint takes a step with no learning rate and zero gradients, to make the state.

    The first step of a warm-up has no learning rate either.
    """
    if any(group.get("lr", 1) for group in optimizer.param_groups):
        return True
    gradients: Any = (p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
    return any((x.to_local() if is_dtensor(x) else x).any() for x in gradients)


class CallReport:
    """Prints on rank 0. In a pipeline the last rank prints too, since only the last stage computes the loss."""

    def __init__(self, installations: Sequence[Installation], script: str, expects_host: bool = True) -> None:
        self._installations, self._script, self._expects_host = installations, script, expects_host
        self._has_stepped = self._has_warned = False
        # Noted at the first step, because a script may destroy its process groups before it ends.
        self._rank, self._is_last_stage = rank(), False

    @contextmanager
    def printing(self) -> Iterator[None]:
        """Print after the first step of any optimiser inside the block, and when the block ends."""
        succeeded = False
        with register_optimizer_step_post_hook(run_eagerly(self._after_step)):
            try:
                yield
                succeeded = True
            except SystemExit as request:
                succeeded = not request.code
                raise
            finally:
                if succeeded or self._called():
                    self._print("at exit")

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._has_stepped and (self._called() or _has_trained(optimizer)):
            self._has_stepped, self._rank = True, rank()
            if dist.is_initialized() and _host.argument("pipeline_model_parallel_size", 1) > 1:
                self._is_last_stage = self._rank == dist.get_world_size() - 1
                self._expects_host &= self._is_last_stage
            self._print("after the first step")

    def _called(self) -> list[HotPath]:
        return [path for each in self._installations for path in each.hot_paths if path.was_called]

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (path.name, f"{path.calls}{' + compiled' * path.is_compiled}", ", ".join(sorted(path.backends)) or "torch")
            for path in self._called()
        ]

    def _print(self, when: str) -> None:
        if self._rank != 0 and not self._is_last_stage:
            return
        if rows := self._rows():
            rows.insert(0, ("hot path", "calls", "back end"))
            names, counts = (max(len(row[column]) for row in rows) for column in (0, 1))
            lines = [f"  {name:<{names}}  {calls:>{counts}}  {backends}" for name, calls, backends in rows]
            lines += [f"  {path.name}: {path.describe()}" for path in self._called() if path.describe is not None]
            say("\n".join([f"{when}, on rank {self._rank}", *lines]))
        elif self._expects_host and not self._has_warned:
            self._has_warned = True
            say(f"warning: {self._why_unused(when)}")

    def _why_unused(self, when: str) -> str:
        if not any(each.replaced for each in self._installations):
            return f"{self._script} imported nothing of MindSpeed-MM or VILA that could be replaced"
        text = f"{when}, rank {self._rank} has called none of the replaced functions, so the switch gains nothing."
        options = [f"  {option}" for each in self._installations for option in each.options]
        return "\n".join([f"{text} These options of the host reach one:", *options]) if options else text
