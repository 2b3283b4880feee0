"""The Ascend back end: AscendC kernels, which csrc/ascend registers for torch_npu's tensors."""

import ctypes
import os
import re
import warnings
from functools import cache, partial
from typing import Any

import torch

from pymmperf.backend import library, loader
from pymmperf.backend.ascend import build, toolkit
from pymmperf.backend.kernels import Kernels
from pymmperf.backend.library import NativeUnavailableError

# Once, so that what is loaded is what the fingerprint vouched for.
_target = cache(build.target)

# No card has run these kernels yet, so their first run belongs in the selftest's child process.
quick_check = None

# With padding before, between and after them, these make 15 of the 16 pieces that fit a launch's arguments.
_MAX_RUNS_IN_ARGUMENTS = 7


def fingerprint(device: torch.device) -> dict[str, str]:
    soc = toolkit.soc_of_cards()
    facts = {"SoC": soc.name, "generation": soc.generation, **_target(soc).required_stamp()}
    if simulator := os.environ.get("PYMMPERF_SIMULATED_NPU"):
        facts["simulated"] = simulator
    return facts


@cache
def has_wide_product() -> bool:
    """Whether CANN can add a product of 16-bit matrices into fp32, which it learnt in 9.1."""
    try:
        version = toolkit.find_cann(toolkit.soc_of_cards()).version
    except NativeUnavailableError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= (9, 1)


def load(device: torch.device) -> Kernels:
    soc = toolkit.soc_of_cards()
    host = loader.load()  # It defines the operators.
    path = library.path_to_load(_target(soc))
    try:
        ctypes.CDLL(str(path))  # torch.ops.load_library would resolve the path, and so undo its pinning.
    except OSError as error:
        raise NativeUnavailableError(f"The Ascend library did not load: {error}") from error
    if soc.support == "experimental":
        warnings.warn(f"pymmperf's kernels are experimental on {soc.name}.", RuntimeWarning, stacklevel=2)
    kernels = loader.dispatched_kernels(host)
    return kernels._replace(copy_segments=partial(_copy_segments, kernels), has_float64=False)


def _copy_segments(kernels: Kernels, x: torch.Tensor, table: torch.Tensor, *rest: Any) -> torch.Tensor:
    if table.shape[0] > _MAX_RUNS_IN_ARGUMENTS and torch.get_device_module("npu").is_current_stream_capturing():
        # A replay would read the table from pinned memory again, long after that has been reused.
        raise RuntimeError(f"a native copy of {table.shape[0]} runs cannot be captured in an NPU graph")
    return kernels.copy_segments(x, table, *rest)
