"""Loading the native library, once per process."""

import importlib.util
import threading
from types import ModuleType

from pymmperf.backend import library, recipe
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


def _try_import() -> ModuleType | str:
    try:
        path = library.find_or_build()
        spec = importlib.util.spec_from_file_location(recipe.MODULE, path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except NativeUnavailableError as error:
        return str(error)
    except ImportError as error:
        return f"The native library did not load: {error}"
    return module
