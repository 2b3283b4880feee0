"""What a back end provides. csrc/ops/schemas.cpp defines what each kernel computes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SCALABLE = (*FLOATS, torch.complex64, torch.complex128)


def multiply_(x: Tensor, factor: Tensor) -> None:
    # An accelerator would round a factor with no dimensions to the 16 bits of `x`, and so bias all its values.
    x.mul_(factor if x.is_cpu else factor.reshape(1))


class Kernels(NamedTuple):
    copy_segments: Callable[[Tensor, Tensor, int, int, Sequence[int], float, float], Tensor]
    """(x, table, dim, span, row_shape, fill, scale). The rows of `x` are its `span` dimensions from `dim` on."""
    softmax_statistics: Callable[[Tensor, Tensor, float], Tensor]
    """(logits, labels, softcap)"""
    softmax_gradient_: Callable[[Tensor, Tensor, Tensor, float], None]
    """(logits, labels, factors, softcap)"""
    has_float64: bool = True
    scale_: Callable[[Tensor, Tensor], None] = multiply_
    """(x, factor), for a contiguous `x` and one value beside it. Only for a device on which torch's own is slow."""


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_scalable(x: Tensor, scale: float) -> None:
    if scale != 1 and x.dtype not in _SCALABLE:
        raise TypeError(f"scale={scale} needs a floating-point x, got {x.dtype}")
