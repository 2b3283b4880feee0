"""The one switch between the native ops and their pure-Python fallbacks."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from pymmperf.backend import loader
from pymmperf.backend.library import NativeUnavailableError

_NAMES = ("auto", "native", "python")
_NATIVE_DEVICE_TYPES = ("cpu",)

# Checked on use rather than here, so that a misspelt variable does not break the import.
_requested = os.environ.get("PYMMPERF_BACKEND", "").strip().lower() or "auto"
_reported_causes: set[str] = set()


def check_name(name: str, argument: str) -> None:
    if name not in _NAMES:
        raise ValueError(f"{argument} must be 'auto', 'native' or 'python', got {name!r}")


def set_backend(name: str) -> None:
    """Choose the back end for the whole process.

    "native" raises where the C++ ops cannot run, "python" never compiles anything, and "auto" uses the C++ ops
    where it can and otherwise warns once. A backward pass uses the back end of its forward pass.
    """
    global _requested
    check_name(name, "the backend name")
    _requested = name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """`set_backend` for the length of a `with` block. It affects every thread."""
    global _requested
    previous = _requested
    set_backend(name)
    try:
        yield
    finally:
        _requested = previous


def active_backend(device: str | torch.device = "cpu") -> str:
    """Whether ops on `device` run as "native" or "python" now. Builds the native library if that is needed."""
    try:
        device_type = torch.device(device).type
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, got {device!r}") from error
    return "python" if native_module(_requested, device_type) is None else "native"


def requested_backend() -> str:
    """The flag as it was set. Ops carry it into their backward pass, and torch.compile guards on it."""
    return _requested


def native_module(backend: str, device_type: str = "cpu") -> ModuleType | None:
    """The loaded library if `backend` means native on this type of device, or None for the fallback."""
    if backend == "python":
        return None
    check_name(backend, "PYMMPERF_BACKEND")
    try:
        if device_type not in _NATIVE_DEVICE_TYPES:
            raise NativeUnavailableError(f"There are no native kernels for {device_type} tensors.")
        return loader.load()
    except NativeUnavailableError as error:
        if backend == "native":
            raise
        if str(error) not in _reported_causes:
            _reported_causes.add(str(error))
            warnings.warn(f"pymmperf is using its Python fallback. {error}", RuntimeWarning, stacklevel=2)
        return None
