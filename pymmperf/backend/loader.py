"""Loading the native library, once per process."""

import importlib.util
import threading
from functools import cache
from types import ModuleType

import torch

from pymmperf.backend import library, recipe
from pymmperf.backend.kernels import Kernels
from pymmperf.backend.library import NativeUnavailableError

_lock = threading.Lock()
_outcome: ModuleType | str | None = None  # The module, or why there is none.


def load() -> ModuleType:
    """The module of host planners. Loading it also registers the kernels as `torch.ops.pymmperf_native`.

    A failure is remembered, so that "auto" means the same for the whole life of the process.
    """
    global _outcome
    if _outcome is None:
        with _lock:
            if _outcome is None:
                _outcome = _try_import()
    if isinstance(_outcome, str):
        raise NativeUnavailableError(_outcome)
    return _outcome


@cache
def dispatched_kernels(module: ModuleType) -> Kernels:
    """The operators of the loaded `module`, which reach whichever C++ kernel is registered for a tensor's device."""
    operators = torch.ops.pymmperf_native
    return Kernels(module.copy_segments, operators.softmax_statistics.default, operators.softmax_gradient_.default)


def _try_import() -> ModuleType | str:
    try:
        path = library.path_to_load()
        spec = importlib.util.spec_from_file_location(recipe.MODULE, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except NativeUnavailableError as error:
        return str(error)
    except ImportError as error:
        return f"The native library did not load: {error}"
    return module
