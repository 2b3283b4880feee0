"""Adding a product of 16-bit matrices straight into an fp32 sum, with no rounding and no temporary between."""

import math
from functools import cache

import torch
from torch import Tensor

from pymmperf.backend import ascend


def add_wide_product_(total: Tensor, left: Tensor, right: Tensor, overwrite: bool) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if overwrite else 1, out=total)


def has_wide_product(dtype: torch.dtype, device: torch.device) -> bool:
    # An older CANN is not tried, because its refusal can surface later and on another thread.
    is_offered = device.type == "cuda" or (device.type == "npu" and ascend.has_wide_product())
    return is_offered and dtype.itemsize == 2 and _passes_trial(dtype, device)


@cache
def _passes_trial(dtype: torch.dtype, device: torch.device) -> bool:
    """Some releases lack `out_dtype`, and some have it but refuse an fp32 addend. This makes one host sync."""
    size = 16
    operand = torch.full((size, size), 1 + 2**-7, dtype=dtype, device=device)
    total = torch.full((size, size), math.nan, dtype=torch.float32, device=device)
    try:
        for overwrite in (True, False):
            add_wide_product_(total, operand.T, operand, overwrite)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return bool((total == 2 * size * (1 + 2**-7) ** 2).all())  # Exact in fp32, and not in 16 bits.
