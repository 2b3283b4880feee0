"""The differentiable segment copy, which every op that moves rows ends in."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pymmperf.backend.flag import device_kernels, native_module
from pymmperf.ops.checks import HOST_WORK_TAGS, MAX_ELEMENTS, check_element_count, has_tangent, is_traced
from pymmperf.ops.segments import fallback

_DOUBLES = (torch.float64, torch.complex128)
_MAX_CAT_RUNS = 8


def _copy(
    x: Tensor,
    table: Tensor,
    dim: int,
    span: int,
    row_shape: Sequence[int],
    fill: float,
    scale: float,
    reverse: bool,
    backend: str,
) -> Tensor:
    """Copy the rows of `x`, which are its `span` dimensions from `dim` on, into rows shaped `row_shape`.

    `reverse` reads the table from target to source, adding where runs overlap: the gradient of the copy.
    """
    # Only the fallback can be captured in a graph, since it then uploads no table.
    asked = "python" if backend == "auto" and fallback.is_capturing(x) else backend
    kernels = device_kernels(asked, x.device, "segments", scale != 1 and x.dtype in _DOUBLES) or fallback
    if reverse:
        if (reversed_table := (native_module(backend) or fallback).reverse_table(table)) is None:
            return fallback.add_segments_back(x, table, dim, row_shape, scale)
        table = reversed_table
    if x.is_cuda and is_short_cat(x, table, dim, row_shape, scale):
        kernels = fallback
    return kernels.copy_segments(x, table, dim, span, row_shape, fill, scale)


def is_short_cat(x: Tensor, table: Tensor, dim: int, row_shape: Sequence[int], scale: float) -> bool:
    """Whether the copy is one `cat` of a few dense slices, which is quicker to launch than a Triton kernel."""
    if table.shape[0] > _MAX_CAT_RUNS or dim != 0 or scale != 1 or not x.is_contiguous():
        return False
    return sum([length for _, _, length in table.tolist()]) == math.prod(row_shape)


def _fake(x: Tensor, table: Tensor, dim: int, span: int, row_shape: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:dim], *row_shape, *x.shape[dim + span :])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    x, table, dim, span, row_shape, _, scale, reverse, backend = inputs
    # Not save_for_backward: offloading hooks would move the table, and checkpointing would recompute for it.
    ctx.opposite = (table, dim, len(row_shape), list(x.shape[dim : dim + span]), 0, scale, not reverse, backend)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return copy_segments(gradient, *ctx.opposite), *[None] * 8


_NAME = "pymmperf::copy_segments"
torch.library.define(
    _NAME,
    "(Tensor x, Tensor table, int dim, int span, SymInt[] row_shape, Scalar fill, float scale, bool reverse, "
    "str backend) -> Tensor",
    tags=HOST_WORK_TAGS,
)
torch.library.impl(_NAME, "default", _copy)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_setup_context)
_operator = torch.ops.pymmperf.copy_segments.default


class _EagerCopy(torch.autograd.Function):
    """The operator without its trips through the dispatcher, which cost more than a small copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        _setup_context(ctx, (x, *arguments), None)
        return _copy(x, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return copy_segments(gradient, *ctx.opposite), None


def copy_segments(x: Tensor, *arguments: Any) -> Tensor:
    """`_copy` with autograd, by the cheapest way that suits `x`."""
    if is_traced(x):
        return _operator(x, *arguments)
    _, dim, span, row_shape = arguments[:4]
    if not 0 < x.numel() * math.prod(row_shape) <= MAX_ELEMENTS:  # A quick bound first, since most copies are small.
        check_element_count(math.prod([*x.shape[:dim], *row_shape, *x.shape[dim + span :]]))
    if x.requires_grad or has_tangent(x):  # The Function has no jvp, so torch refuses a tangent.
        return _EagerCopy.apply(x, arguments)
    return _copy(x, *arguments)
