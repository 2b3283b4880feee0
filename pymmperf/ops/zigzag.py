"""The zigzag order of context parallelism, which gives every rank the same amount of causal attention.

Both functions are one pass over the data with the scale fused, and neither communicates.
"""

import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.ops.checks import as_float, as_int, as_world_size, check_tensor, holds, wrap_dim
from pymmperf.ops.segments import tables
from pymmperf.ops.segments.copy import copy_segments, is_traced

_SCALABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128)


def zigzag_shard(x: Tensor, *, rank: int, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Cut `x` into `2 * world_size` blocks along `dim`; join block `rank` and its mirror image, times `scale`."""
    rank, world_size = as_int("rank", rank), as_world_size("world_size", world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, {world_size}), got {rank}")
    return _reorder(x, rank, world_size, dim, scale)


def zigzag_restore(x: Tensor, *, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Put all ranks' shards, joined along `dim` in rank order, back in sequence order, times `scale`."""
    return _reorder(x, None, as_world_size("world_size", world_size), dim, scale)


def _reorder(x: Tensor, rank: int | None, world_size: int, dim: int, scale: float) -> Tensor:
    check_tensor("x", x)
    dim, scale = wrap_dim(dim, x.dim()), as_float("scale", scale)
    if x.dtype not in _SCALABLE and scale != 1:
        raise TypeError(f"scale={scale} needs a floating-point x, got {x.dtype}")
    length = x.shape[dim]
    if not holds(length % (2 * world_size) == 0):
        raise ValueError(
            f"x has length {length} along dim {dim}, which is not a multiple of 2 * world_size = {2 * world_size}"
        )
    block = length // (2 * world_size)
    last = 2 * world_size - 1
    blocks = [*range(0, last, 2), *range(last, 0, -2)] if rank is None else [rank, last - rank]
    starts, backend = [index * block for index in blocks], requested_backend()
    table, _ = tables.take(is_traced(x), starts, [block] * len(starts), length, backend)
    rows = length if rank is None else 2 * block
    return copy_segments(x, table, dim, 1, [rows], 0, scale, False, backend)
