"""Sending what the host has planned to a device."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device, which takes pinned memory."""
    x = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if x.is_cpu and device.type in ("cuda", "npu") and x.numel():
        return x.contiguous().pin_memory().to(device, non_blocking=True)
    return x.to(device)
