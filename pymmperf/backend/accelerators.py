"""The back ends of accelerators, which are imported when a tensor of theirs first arrives."""

import importlib
from typing import Protocol, cast

import torch

from pymmperf.backend import selftest_record
from pymmperf.backend.kernels import Kernels
from pymmperf.backend.library import NativeUnavailableError

_MODULES = {"npu": "pymmperf.backend.ascend", "cuda": "pymmperf.backend.cuda"}
DEVICE_TYPES = tuple(_MODULES)

_outcomes: dict[tuple[torch.device, bool], Kernels | str] = {}  # The kernels, or why there are none.


class Accelerator(Protocol):
    """The module of one back end. Both functions raise NativeUnavailableError if its kernels cannot run."""

    def fingerprint(self, device: torch.device) -> dict[str, str]:
        """What a passed selftest vouches for: the kind of chip, its toolchain and our sources. Never compiles."""

    def load(self, device: torch.device) -> Kernels: ...


def accelerator(device: torch.device) -> Accelerator:
    if device.type not in _MODULES:
        raise NativeUnavailableError(f"There are no native kernels for {device.type} tensors.")
    return cast(Accelerator, importlib.import_module(_MODULES[device.type]))


def load(device: torch.device, needs_selftest: bool) -> Kernels:
    """A failure is remembered, so that "auto" means the same for the whole life of the process."""
    if (outcome := _outcomes.get((device, needs_selftest))) is None:
        try:
            module = accelerator(device)
            if needs_selftest:
                selftest_record.require(device.type, module.fingerprint(device))
            outcome = module.load(device)
        except NativeUnavailableError as error:
            outcome = str(error)
        _outcomes[device, needs_selftest] = outcome
    if isinstance(outcome, str):
        raise NativeUnavailableError(outcome)
    return outcome
