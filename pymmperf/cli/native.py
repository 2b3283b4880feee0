"""The commands that report on and build the native library."""

import os
import platform
import shutil
from importlib import metadata

import torch

from pymmperf._utils.text import printable
from pymmperf.backend import accelerators, flag, library, loader, selftest_record
from pymmperf.backend.ascend import build as ascend_build
from pymmperf.backend.kernels import OPS
from pymmperf.cli.devices import available_accelerators


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show(name: str, value: object) -> None:
    print(f"{name + ':':<17}{printable(value)}")


def info() -> None:
    """Show versions, the back-end flag and the state of the native library and of each accelerator; never compiles."""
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
    for device in available_accelerators():
        _show_accelerator(device)


def _show_accelerator(device: torch.device) -> None:
    try:
        fingerprint = accelerators.accelerator(device).fingerprint(device)
    except library.NativeUnavailableError as error:
        _show(device.type, f"the fallback. {error}")
        return
    _show(device.type, ", ".join(f"{key} {printable(value)}" for key, value in fingerprint.items()))
    missing = f'not passed; "auto" uses the fallback until `pymmperf selftest --device {device.type}` has'
    if accelerators.accelerator(device).quick_check:
        missing = "not checked yet; the first use does that"
    for op in OPS:
        _show(f"{device.type} {op}", selftest_record.read(fingerprint, op) or missing)


def build() -> None:
    """Compile the native library and an accelerator's kernels now, unless usable ones exist, and check they load."""
    print(f"native library: {printable(os.path.realpath(str(loader.load().__file__)))}")
    devices = available_accelerators()
    for device in devices:
        accelerators.accelerator(device).load(device)
        print(f"{device.type} kernels: ready")
    if not devices and os.environ.get("SOC_VERSION"):  # As in the build of a container image.
        target = ascend_build.target(ascend_build.soc_to_build_for())
        print(f"npu kernels: {printable(library.find_or_build(target))}, not loaded")
