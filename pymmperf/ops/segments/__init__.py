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
    """Join the runs `[start, start + length)` of `x` along `dim`, in the order given. Makes no collective.

    Args:
        x: [..., rows, ...], with the rows at `dim`.
        starts: [runs]. Runs may be empty and may overlap; the gradients of overlapping runs add up.
        lengths: [runs]. Keep both on the host: reading them from a device is a host sync.

    Returns:
        [..., sum(lengths), ...], new and contiguous.

    Raises:
        IndexError: if a run reaches outside `x`, or `dim` is out of range.
        ValueError: if a length is negative, or there are not as many lengths as starts.

    Example:
        >>> pymmperf.take_segments(torch.arange(10), starts=[7, 0], lengths=[3, 2])
        tensor([7, 8, 9, 0, 1])
    """
    check_tensor("x", x)
    dim, backend = wrap_dim(dim, x.dim()), requested_backend()
    table, rows = tables.take(is_traced(x), backend, starts, lengths, x.shape[dim])
    _check_result_size(x, dim, rows)
    return copy_segments(x, table, dim, 1, [rows], 0, 1.0, False, backend)


def pad_segments(
    x: Tensor, lengths: Integers, *, dim: int = 0, length: int | None = None, side: str = "right", fill: float = 0
) -> Tensor:
    """Pad items that lie end to end along `dim` to one length. Makes no collective.

    Args:
        x: [..., sum(lengths), ...], with the rows at `dim`.
        lengths: [items]. Keep them on the host: reading them from a device is a host sync.
        length: the padded length. The default is the longest item's.
        side: where the padding goes, "right" or "left".
        fill: the padding's value, which the dtype of `x` must hold.

    Returns:
        [..., items, length, ...], new and contiguous.

    Raises:
        ValueError: if `lengths` do not add up to the rows of `x`, one exceeds `length`, or `fill` does not fit.

    Example:
        >>> pymmperf.pad_segments(torch.tensor([1, 2, 3]), [1, 2], fill=-1)
        tensor([[ 1, -1],
                [ 2,  3]])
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
    """Drop the padding and join the items: the inverse of `pad_segments`. Makes no collective.

    Args:
        padded: [..., items, length, ...].
        lengths: [items].
        dim: the rows' dimension in the result, so the value given to `pad_segments` undoes it, negative or not.
        side: where the padding is, "right" or "left".

    Returns:
        [..., sum(lengths), ...], new and contiguous.

    Raises:
        ValueError: if there is not one length for each item, or one exceeds the padded length.

    Example:
        >>> pymmperf.unpad_segments(torch.tensor([[1, -1], [2, 3]]), [1, 2])
        tensor([1, 2, 3])
    """
    check_tensor("padded", padded)
    if padded.dim() < 2:
        raise ValueError(f"padded must have at least 2 dimensions, got shape {list(padded.shape)}")
    dim, backend = wrap_dim(dim, padded.dim() - 1), requested_backend()
    items, length = padded.shape[dim], padded.shape[dim + 1]
    table, rows = tables.unpad(is_traced(padded), backend, lengths, items, length, _pads_left(side))
    return copy_segments(padded, table, dim, 2, [rows], 0, 1.0, False, backend)


def _check_result_size(x: Tensor, dim: int, rows: int) -> None:
    if is_traced(x) or 0 < x.numel() * rows <= MAX_ELEMENTS:
        return
    if (elements := math.prod(x.shape[:dim]) * rows * math.prod(x.shape[dim + 1 :])) > MAX_ELEMENTS:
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
