"""The back ends of accelerators, which are imported when a tensor of theirs first arrives."""

import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, cast

import torch

from pymmperf.backend import selftest_record
from pymmperf.backend.kernels import Kernels, Op
from pymmperf.backend.library import NativeUnavailableError

_MODULES = {"npu": "pymmperf.backend.ascend", "cuda": "pymmperf.backend.cuda"}
DEVICE_TYPES = tuple(_MODULES)

_outcomes: dict[tuple[torch.device, Op, bool], Kernels | str] = {}  # The kernels, or why there are none.


class Accelerator(Protocol):
    """The module of one back end. Its functions raise NativeUnavailableError if its kernels cannot run."""

    quick_check: Callable[[torch.device, Kernels, Op], None] | None
    """What the first use of an op runs if no selftest is on record. Without it, the selftest is required."""

    def fingerprint(self, device: torch.device) -> dict[str, str]:
        """What a passed selftest vouches for: the kind of chip, its toolchain and our sources. Never compiles."""

    def load(self, device: torch.device) -> Kernels: ...


def accelerator(device: torch.device) -> Accelerator:
    if device.type not in _MODULES:
        raise NativeUnavailableError(f"There are no native kernels for {device.type} tensors.")
    return cast(Accelerator, importlib.import_module(_MODULES[device.type]))


def load(device: torch.device, op: Op, needs_pass: bool) -> Kernels:
    """A failure is remembered, so that "auto" means the same for the whole life of the process."""
    if (outcome := _outcomes.get((device, op, needs_pass))) is None:
        try:
            outcome = _load_if_passed(device, op) if needs_pass else accelerator(device).load(device)
        except NativeUnavailableError as error:
            outcome = str(error)
        _outcomes[device, op, needs_pass] = outcome
    if isinstance(outcome, str):
        raise NativeUnavailableError(outcome)
    return outcome


def _load_if_passed(device: torch.device, op: Op) -> Kernels:
    module, command = accelerator(device), f"`pymmperf selftest --device {device.type}`"
    fingerprint = module.fingerprint(device)
    result = selftest_record.read(fingerprint, op)
    if result == "failed":
        raise NativeUnavailableError(f"The {device.type} kernels for the {op} failed their last {command}.")
    if result is not None:
        return module.load(device)
    if module.quick_check is None:
        raise NativeUnavailableError(
            f"The {device.type} kernels have not passed their selftest with this chip, toolchain and build. "
            f"Run {command} once, and they will be used."
        )
    # Ranks that start together each check their own card, so none waits for another.
    kernels = module.load(device)
    module.quick_check(device, kernels, op)
    with suppress(OSError, NativeUnavailableError):  # Without a writable cache, each process checks anew.
        selftest_record.write(fingerprint, op, "passed the quick check")
    return kernels
