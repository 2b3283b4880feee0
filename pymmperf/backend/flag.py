"""The one switch between the native ops and their pure-Python fallbacks."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, TypeVar

import torch

from pymmperf.backend import accelerators, loader
from pymmperf.backend.kernels import OPS, Kernels, Op
from pymmperf.backend.library import NativeUnavailableError

_NAMES = ("auto", "native", "python")
_CPU = torch.device("cpu")
_Native = TypeVar("_Native")

# Checked on use rather than here, so that a misspelt variable does not break the import.
_requested = os.environ.get("PYMMPERF_BACKEND", "").strip().lower() or "auto"
_reported_causes: set[str] = set()
observed: set[str] | None = None
"""While this is a set, the name of every back end that an op is given goes into it."""


def check_name(name: str, argument: str) -> None:
    if name not in _NAMES:
        raise ValueError(f"{argument} must be 'auto', 'native' or 'python', got {name!r}")


def set_backend(name: Literal["auto", "native", "python"]) -> None:
    """Choose the back end for the whole process. Makes no collective, and the ranks of a job may choose differently.

    A backward pass uses the back end of its forward pass.

    Args:
        name: "native" raises where the native ops cannot run, and "python" never compiles anything. "auto" uses the
            native ops where it can, and otherwise warns once. On a GPU it first checks each op's kernels for a few
            seconds, once for each machine. On an NPU it needs a passed `pymmperf selftest`.

    Raises:
        ValueError: for any other name.

    Example:
        >>> pymmperf.set_backend("native")
        >>> pymmperf.active_backend()
        'native'
    """
    global _requested
    check_name(name, "the backend name")
    _requested = name


@contextmanager
def use_backend(name: Literal["auto", "native", "python"]) -> Iterator[None]:
    """`set_backend` for the length of a `with` block. It affects every thread, and makes no collective.

    Raises:
        ValueError: for an unknown name, when the block is entered.

    Example:
        >>> with pymmperf.use_backend("python"):
        ...     pymmperf.active_backend()
        'python'
    """
    global _requested
    previous = _requested
    set_backend(name)
    try:
        yield
    finally:
        _requested = previous


def active_backend(device: str | torch.device = "cpu") -> Literal["native", "python"]:
    """Say which back end runs the ops on `device` now. Builds and checks the kernels if need be; no collective.

    Returns:
        "native" if every op is native there, and "python" if any uses the fallback.

    Raises:
        ValueError: if `device` names no device.
        RuntimeError: if the flag is "native" and the native ops cannot run there.

    Example:
        >>> with pymmperf.use_backend("python"):
        ...     pymmperf.active_backend("cpu")
        'python'
    """
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, got {device!r}") from error
    return "python" if None in [device_kernels(_requested, device, op) for op in OPS] else "native"


def requested_backend() -> str:
    """The flag as it was set. Ops carry it into their backward pass, and torch.compile guards on it."""
    return _requested


def native_module(backend: str) -> ModuleType | None:
    """The library of host planners if `backend` means native, or None for the fallback."""
    if backend == "python":
        return _noted(None)
    check_name(backend, "PYMMPERF_BACKEND")
    try:
        return _noted(loader.load())
    except NativeUnavailableError as error:
        _fall_back(backend, error)
        return _noted(None)


def device_kernels(backend: str, device: torch.device, op: Op, in_float64: bool = False) -> Kernels | None:
    """The kernels if `backend` means native for `op` on `device`, or None for the fallback."""
    if backend == "python":
        return _noted(None)
    check_name(backend, "PYMMPERF_BACKEND")
    try:
        if device == _CPU:
            return _noted(loader.dispatched_kernels(loader.load()))
        if device.type == "cpu":  # With an index.
            return device_kernels(backend, _CPU, op)
        kernels = accelerators.load(device, op, needs_pass=backend == "auto")
        if in_float64 and not kernels.has_float64:
            raise NativeUnavailableError(f"The {device.type} kernels do not compute in fp64.")
        return _noted(kernels)
    except NativeUnavailableError as error:
        _fall_back(backend, error)
        return _noted(None)


def _noted(native: _Native) -> _Native:
    if observed is not None:
        observed.add("python" if native is None else "native")
    return native


def _fall_back(backend: str, error: NativeUnavailableError) -> None:
    if backend == "native":
        raise error
    if str(error) not in _reported_causes:
        _reported_causes.add(str(error))
        warnings.warn(f"pymmperf is using its Python fallback. {error}", RuntimeWarning, stacklevel=3)
