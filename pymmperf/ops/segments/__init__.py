"""Padded gather and split: copy runs of rows in one pass.

These work on any dtype, dim and stride, always return a new contiguous tensor, and are differentiable to any
order. Under torch.compile, pass `starts` and `lengths` as int64 CPU tensors, so that new values do not recompile.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.ops.checks import (
    INT64_MAX,
    MAX_ELEMENTS,
    Integers,
    as_int,
    check_choice,
    check_real,
    check_tensor,
    is_traced,
    wrap_dim,
)
from pymmperf.ops.segments import tables
from pymmperf.ops.segments.copy import copy_segments


def take_segments(x: Tensor, starts: Integers, lengths: Integers, *, dim: int = 0) -> Tensor:
    """The runs `[start, start + length)` of `x` along `dim`, joined in the order given.

    Runs may be empty and may overlap; the gradients of overlapping runs add up.
    """
    check_tensor("x", x)
    dim, backend = wrap_dim(dim, x.dim()), requested_backend()
    table, rows = tables.take(is_traced(x), backend, starts, lengths, x.shape[dim])
    _check_result_size(x, dim, rows)
    return copy_segments(x, table, dim, 1, [rows], 0, 1.0, False, backend)


def pad_segments(
    x: Tensor, lengths: Integers, *, dim: int = 0, length: int | None = None, side: str = "right", fill: float = 0
) -> Tensor:
    """Turn the `sum(lengths)` rows of `x` at `dim` into `[len(lengths), length]`, with `fill` on the given `side`.

    `length` defaults to the longest.
    """
    check_tensor("x", x)
    dim, backend = wrap_dim(dim, x.dim()), requested_backend()
    if length is not None:
        length = as_int("length", length, minimum=0)
    fill = as_fill(fill, x.dtype)
    table, longest = tables.pad(is_traced(x), backend, lengths, x.shape[dim], length, _pads_left(side))
    row_shape = [table.shape[0], longest if length is None else length]
    _check_result_size(x, dim, row_shape[0] * row_shape[1])
    return copy_segments(x, table, dim, 1, row_shape, fill, 1.0, False, backend)


def unpad_segments(padded: Tensor, lengths: Integers, *, dim: int = 0, side: str = "right") -> Tensor:
    """The inverse of `pad_segments`: turn `[len(lengths), length]` at `dim` into `sum(lengths)` rows.

    `dim` is the dimension of the result, so the value given to `pad_segments` undoes it, negative or not.
    """
    check_tensor("padded", padded)
    if padded.dim() < 2:
        raise ValueError(f"padded must have at least 2 dimensions, got shape {list(padded.shape)}")
    dim, backend = wrap_dim(dim, padded.dim() - 1), requested_backend()
    items, length = padded.shape[dim], padded.shape[dim + 1]
    table, rows = tables.unpad(is_traced(padded), backend, lengths, items, length, _pads_left(side))
    return copy_segments(padded, table, dim, 2, [rows], 0, 1.0, False, backend)


def _check_result_size(x: Tensor, dim: int, rows: int) -> None:
    if is_traced(x):
        return
    shape = list(x.shape)
    shape[dim] = rows
    if (elements := math.prod(shape)) > MAX_ELEMENTS:
        raise ValueError(f"the result would have {elements} elements, more than the limit of {MAX_ELEMENTS}")


def _pads_left(side: str) -> bool:
    check_choice("side", side, ("left", "right"))
    return side == "left"


def as_fill(fill: Any, dtype: torch.dtype) -> Any:
    """`fill` as a Python number that `dtype` holds. torch itself would wrap -1 to 255, or cut 0.5 to 0."""
    if type(fill) is int and fill == 0:
        return fill
    if dtype.is_complex and isinstance(fill, complex):
        return fill
    check_real("fill", fill)
    if dtype.is_floating_point or dtype.is_complex:
        has_infinity = dtype.itemsize > 1 or dtype == torch.float8_e5m2
        if not abs(fill) > torch.finfo(dtype).max or (has_infinity and abs(fill) == float("inf")):
            return float(fill)
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if low <= fill <= min(high, INT64_MAX) and fill == int(fill):
            return int(fill)
    raise ValueError(f"fill={fill} cannot be stored in {dtype}")
