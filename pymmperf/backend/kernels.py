"""What a back end provides. csrc/ops/schemas.cpp defines what each kernel computes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Kernels(NamedTuple):
    copy_segments: Callable[[Tensor, Tensor, int, int, Sequence[int], float, float], Tensor]
    """(x, table, dim, span, row_shape, fill, scale). The rows of `x` are its `span` dimensions from `dim` on."""
    softmax_statistics: Callable[[Tensor, Tensor, float], Tensor]
    """(logits, labels, softcap)"""
    softmax_gradient_: Callable[[Tensor, Tensor, Tensor, float], None]
    """(logits, labels, factors, softcap)"""
    has_float64: bool = True
