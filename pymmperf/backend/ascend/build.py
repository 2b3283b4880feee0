"""Driving cmake/ to build the Ascend library, and the stamp that records it."""

import os
import shutil
import sysconfig
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

from pymmperf._utils import versions
from pymmperf.backend import library, recipe
from pymmperf.backend.ascend import toolkit
from pymmperf.backend.library import NativeUnavailableError

_FILES = ("_ascend.so", "libpymmperf_ascend_kernels.so")
_STAMP_NAME = "_ascend.json"


def target(soc: toolkit.Soc) -> library.Target:
    """Raises if CANN or torch_npu is missing. Chips of one architecture share a library."""
    cann = toolkit.find_cann(soc)
    folders = [recipe.source_root() / "ascend", toolkit.cmake_folder()]  # The host's stamp covers the rest of csrc.
    sources = [path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()]
    stamp = {
        **recipe.required_stamp(),
        "torch_npu": _torch_npu_version(),
        "CANN": cann.version,
        "architecture": f"dav-{soc.architecture}",
        "Ascend sources": recipe.checksum(sources)[:16],
    }
    return library.Target("Ascend kernels", _FILES, _STAMP_NAME, stamp.copy, partial(_compile, soc, cann, stamp))


def soc_to_build_for() -> toolkit.Soc:
    """The card's, or on a machine without one, the one that SOC_VERSION names."""
    try:
        return toolkit.soc_of_cards()
    except NativeUnavailableError as error:
        if name := os.environ.get("SOC_VERSION"):
            return toolkit.soc_named(name)
        raise NativeUnavailableError(f"{error} To build without a card, set SOC_VERSION.") from error


def _torch_npu_version() -> str:
    toolkit.torch_npu_home()
    try:
        return metadata.version("torch_npu")
    except metadata.PackageNotFoundError as error:
        raise NativeUnavailableError("torch_npu has no package metadata, so its version is unknown.") from error


def _compile(soc: toolkit.Soc, cann: toolkit.Cann, stamp: dict[str, str], scratch: Path) -> None:
    # The scripts of a virtual environment that is not activated are not on PATH.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if (cmake := shutil.which("cmake", path=search_path)) is None:
        raise NativeUnavailableError("cmake was not found; `pip install cmake` or the `npu` extra brings it.")
    output = scratch / "pymmperf"
    variables = {
        "SOC_VERSION": soc.name,
        "CANN_HOME": cann.home,
        "TORCH_HOME": Path(torch.__file__).parent,
        "TORCH_NPU_HOME": toolkit.torch_npu_home(),
        "TORCH_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        # The compilers of older Ascend hosts stop at 17, so 20 is asked for only where torch needs it.
        "TORCH_CXX_STANDARD": versions.TORCH_CXX_STANDARD,
        "OUTPUT_FOLDER": output,
    }
    generator = ["-G", "Ninja"] if shutil.which("ninja", path=search_path) else []
    configure = [cmake, "-S", str(toolkit.cmake_folder()), "-B", "build", *generator]
    configure += [f"-D{name}={value}" for name, value in variables.items()]
    for command in (configure, [cmake, "--build", "build"]):
        # bisheng finds its own headers and libraries through ASCEND_HOME_PATH.
        library.run_build_step("cmake", command, scratch, PATH=search_path, ASCEND_HOME_PATH=str(cann.home))
    recipe.write_stamp(output / _STAMP_NAME, stamp, [output / name for name in _FILES])
