"""What a back end provides. csrc/ops/schemas.cpp defines what each kernel computes."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Op = Literal["segments", "loss"]
"""The kernels of one op are checked and used together, and apart from those of the other."""
OPS: tuple[Op, ...] = ("segments", "loss")

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SCALABLE = (*FLOATS, torch.complex64, torch.complex128)


class Kernels(NamedTuple):
    copy_segments: Callable[[Tensor, Tensor, int, int, Sequence[int], float, float], Tensor]
    """(x, table, dim, span, row_shape, fill, scale). The rows of `x` are its `span` dimensions from `dim` on."""
    softmax_statistics: Callable[..., Tensor]
    """(logits, labels, softcap, with_entropy=False)"""
    softmax_gradient_: Callable[[Tensor, Tensor, Tensor, float], None]
    """(logits, labels, factors, softcap)"""
    has_float64: bool = True
    scale_rows_: Callable[[Tensor, Tensor], None] | None = None
    """(x, factors), for a contiguous [rows, width] and a factor for each row. Optional."""
    unnormalized_gradient_: Callable[[Tensor, Tensor], Tensor] | None = None
    """(logits, labels), in bf16. Optional, and only together with `scale_rows_`.

    Does the work of both softmax kernels in one pass. Overwrites the logits by sum_exp * (softmax - one_hot), and
    returns the statistics, with a logit at most 20 below the largest as row_max and 0 as the sum of the logits.
    """


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_scalable(x: Tensor, scale: float) -> None:
    if scale != 1 and x.dtype not in _SCALABLE:
        raise TypeError(f"scale={scale} needs a floating-point x, got {x.dtype}")
