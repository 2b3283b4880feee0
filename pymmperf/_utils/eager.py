"""Keeping torch.compile out of code that plans on the host and talks to other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.utils.module_tracker import ModuleTracker

from pymmperf._utils import versions

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def run_eagerly(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without importing the compiler, which takes seconds, for programs that have none."""
    disabled: Callable[_Parameters, _Result] | None = None

    @wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal disabled
        if not versions.is_compiler_imported():
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return wrapper


def profiled(phase: str) -> AbstractContextManager[Any]:
    """Return a range for torch's profiler. Compiled code has none, since the compiler would drop it and warn."""
    return nullcontext() if torch.compiler.is_compiling() else torch.profiler.record_function(f"pymmperf::{phase}")


def is_recomputing() -> bool:
    """Whether this forward pass is one that activation checkpointing repeats during the backward pass."""
    return not torch.compiler.is_compiling() and ModuleTracker().is_bw
