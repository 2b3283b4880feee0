"""The commands that report on and build the native library."""

import platform
import shutil
from importlib import metadata

import torch

from pymmperf.backend import flag, library, loader


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show(name: str, value: object) -> None:
    print(f"{name + ':':<17}{value}")


def info() -> None:
    """Show versions, the back-end flag and the state of the native library; never compiles."""
    _show("pymmperf", _version("pymmperf"))
    _show("python", f"{platform.python_version()} on {platform.machine()}")
    _show("torch", f"{torch.__version__}, {torch.get_num_threads()} threads")
    _show("transformers", _version("transformers"))
    _show("compiler", shutil.which(library.compiler().split()[0]) or f"{library.compiler()} not found")
    try:
        _show("cache", library.cache_folder())
    except library.NativeUnavailableError as error:
        _show("cache", error)
    flag.check_name(flag.requested_backend(), "PYMMPERF_BACKEND")
    _show("backend flag", flag.requested_backend())
    for rejection in library.rejections():
        _show("skipped", rejection)
    path = library.find()
    _show("native library", path or "not built; `pymmperf build` or the first use compiles it")
    if path is not None:
        _show("cpu back end", flag.active_backend())
        if flag.active_backend() == "native":
            _show("instruction set", torch.ops.pymmperf_native.instruction_set())


def build() -> None:
    """Compile the native library now, unless a usable one exists, and check that it loads."""
    print(f"native library: {loader.load().__file__}")
