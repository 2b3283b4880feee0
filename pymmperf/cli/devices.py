"""Finding the accelerators of this machine, without opening them."""

import importlib
import importlib.util

import torch

from pymmperf.backend.accelerators import DEVICE_TYPES
from pymmperf.backend.library import NativeUnavailableError


def _why_not_available(device_type: str) -> str | None:
    """Why there is no device of this type, or None if there is one."""
    if device_type == "npu" and not hasattr(torch, "npu"):  # Autoloading can be switched off.
        if importlib.util.find_spec("torch_npu") is None:
            return "torch_npu is not installed"
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            return f"torch_npu cannot be imported: {error}"
    return None if torch.get_device_module(device_type).is_available() else f"torch {torch.__version__} finds none"


def available_accelerators() -> list[torch.device]:
    """The first device of each type that we have kernels for."""
    return [torch.device(device_type, 0) for device_type in DEVICE_TYPES if _why_not_available(device_type) is None]


def chosen_device(name: str | None) -> torch.device:
    """The device that `--device` names, or by default an accelerator if there is one."""
    if name is None:
        return next(iter(available_accelerators()), torch.device("cpu"))
    device_type, colon, index = name.partition(":")
    if device_type not in ("cpu", *DEVICE_TYPES) or (colon and not index.isdecimal()):
        raise ValueError(f"--device must be cpu, cuda or npu, with an index such as npu:1 if need be, got {name!r}")
    if device_type == "cpu":
        return torch.device("cpu")
    if reason := _why_not_available(device_type):
        raise NativeUnavailableError(f"There is no {device_type} device: {reason}.")
    if int(index or 0) >= (count := torch.get_device_module(device_type).device_count()):
        raise ValueError(f"--device is {name}, but the last {device_type} device is {device_type}:{count - 1}")
    return torch.device(device_type, int(index or 0))
