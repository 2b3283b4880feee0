"""Counting the calls of the functions that `install` has put in place, and noting which back end served them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend import flag


@dataclass
class HotPath:
    name: str
    calls: int = 0
    is_compiled: bool = False
    """Whether torch.compile has traced a call. Those are not counted, since each new count would recompile."""
    backends: set[str] = field(default_factory=set)
    """Those that the calls' ops were given. It stays empty for a function that needs none of our kernels."""
    describe: Callable[[], str] | None = None
    """Says what the calls have gained."""

    @property
    def was_called(self) -> bool:
        return self.calls > 0 or self.is_compiled

    def counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                self.is_compiled = True
                return function(*args, **kwargs)
            self.calls += 1
            outer, flag.observed = flag.observed, self.backends
            try:
                return function(*args, **kwargs)
            finally:
                flag.observed = outer
                if outer is not None:
                    outer |= self.backends

        return counted

    def watch(self, module: torch.nn.Module, count: Callable[[], int]) -> None:
        """For work that is done inside the calls of `module`, and that keeps its own `count`."""

        def enter(*_: Any) -> None:
            flag.observed = self.backends

        def leave(*_: Any) -> None:
            flag.observed, self.calls = None, count()

        module.register_forward_pre_hook(run_eagerly(enter))
        module.register_forward_hook(run_eagerly(leave), always_call=True)
