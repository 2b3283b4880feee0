"""The Ascend back end: AscendC kernels, which csrc/ascend registers for torch_npu's tensors."""

import ctypes
import os
import warnings
from functools import cache

import torch

from pymmperf.backend import library, loader
from pymmperf.backend.ascend import build, toolkit
from pymmperf.backend.kernels import Kernels
from pymmperf.backend.library import NativeUnavailableError

# Once, so that what is loaded is what the fingerprint vouched for.
_target = cache(build.target)


def fingerprint(device: torch.device) -> dict[str, str]:
    soc = toolkit.soc_of_cards()
    facts = {"SoC": soc.name, "generation": soc.generation, **_target(soc).required_stamp()}
    if simulator := os.environ.get("PYMMPERF_SIMULATED_NPU"):
        facts["simulated"] = simulator
    return facts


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
    return loader.dispatched_kernels(host)._replace(has_float64=False)
