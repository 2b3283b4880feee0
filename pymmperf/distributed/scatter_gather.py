"""The differentiable collectives on a `Division`: scatter, gather and all-to-all. None of them exchanges sizes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.distributed.collectives import all_gather_equal, all_to_all_flat
from pymmperf.distributed.division import Division, with_rows
from pymmperf.distributed.tensor_meta import resized
from pymmperf.ops.checks import check_element_count

_Move = Callable[[Tensor], Tensor]


class Axis(NamedTuple):
    """A dimension whose rows are divided among the ranks of a group."""

    dim: int
    """Not negative."""
    division: Division
    group: dist.ProcessGroup


def scatter(x: Tensor, axis: Axis, *, fill: float = 0, gather_gradient: bool, gradient_scale: float = 1.0) -> Tensor:
    """Return this rank's shard of the whole `x`. The gradient is all-gathered, or else 0 in other ranks' rows."""
    options = axis, requested_backend()
    backward = partial(_all_gather if gather_gradient else _place_shard, *options, gradient_scale)
    forward, second = partial(_shard, *options, 1.0, fill=fill), partial(_shard, *options, gradient_scale)
    return _Linear.apply(x, forward, backward, second, gather_gradient)


def gather(x: Tensor, axis: Axis, *, sum_gradient: bool, gradient_scale: float = 1.0, recompute: bool = True) -> Tensor:
    """Return the whole from each rank's shard `x`. The gradient is reduce-scattered, or else this rank's own part.

    Args:
        recompute: make activation checkpointing repeat the all-gather, even if nothing after it needs that.
    """
    check_element_count(math.prod(with_rows(x.shape, axis.dim, axis.division.length)))
    options = axis, requested_backend()
    backward = partial(_reduce_scatter if sum_gradient else _shard, *options, gradient_scale)
    forward, second = partial(_all_gather, *options, 1.0), partial(_all_gather, *options, gradient_scale)
    return _Linear.apply(x, forward, backward, second, recompute)


def all_to_all(x: Tensor, scattered: Axis, gathered: Axis) -> Tensor:
    """From a tensor that is whole along `scattered` and a shard along `gathered`, return the reverse."""
    backend = requested_backend()
    forward, backward = (
        partial(_all_to_all, *axes, backend) for axes in ((scattered, gathered), (gathered, scattered))
    )
    return _Linear.apply(x, forward, backward, forward, True)


def _shard(axis: Axis, backend: str, scale: float, whole: Tensor, fill: float = 0) -> Tensor:
    return axis.division.shard(whole, axis.group.rank(), axis.dim, fill, scale, backend)


def _place_shard(axis: Axis, backend: str, scale: float, shard: Tensor) -> Tensor:
    return axis.division.place_shard(shard, axis.group.rank(), axis.dim, scale, backend)


def _all_gather(axis: Axis, backend: str, scale: float, shard: Tensor) -> Tensor:
    dim, division = axis.dim, axis.division.evened
    blocks = all_gather_equal(resized(shard, dim, int(division.sizes[0])), axis.group)
    return division.from_blocks(blocks.view(-1), with_rows(shard.shape, dim, division.length), dim, scale, backend)


def _reduce_scatter(axis: Axis, backend: str, scale: float, whole: Tensor) -> Tensor:
    dim, division, group = axis
    sent, shape = division.block_sizes(whole.shape, dim), with_rows(whole.shape, dim, division.sizes[group.rank()])
    parts = all_to_all_flat(division.to_blocks(whole, dim, backend), sent, [sent[group.rank()]] * group.size(), group)
    total = parts.view(group.size(), *shape).sum(0)
    return total if scale == 1 else total.mul_(scale)


def _all_to_all(scattered: Axis, gathered: Axis, backend: str, x: Tensor) -> Tensor:
    dim, division, group = scattered
    shape = with_rows(
        with_rows(x.shape, dim, int(division.sizes[group.rank()])), gathered.dim, gathered.division.length
    )
    sent, received = division.block_sizes(x.shape, dim), gathered.division.block_sizes(shape, gathered.dim)
    is_even = division.is_even_split and gathered.division.is_even_split
    blocks = all_to_all_flat(division.to_blocks(x, dim, backend), sent, received, group, is_even)
    return gathered.division.from_blocks(blocks, shape, gathered.dim, 1.0, backend)


class _Linear(torch.autograd.Function):
    """Applies `move`. Its gradient is `backward`, whose gradient is `second`, whose gradient is `backward` again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, move: _Move, backward: _Move, second: _Move, recompute: bool) -> Tensor:
        ctx.opposite = backward, second, backward, recompute
        if recompute:  # Activation checkpointing then gets this far on every rank, whatever else the ranks have saved.
            ctx.save_for_backward(torch.empty(0))
        return move(x.detach()).detach()  # A view made in here could not be modified in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return _Linear.apply(gradient, *ctx.opposite), None, None, None, None
