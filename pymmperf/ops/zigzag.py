"""The zigzag order of context parallelism, which gives every rank the same amount of causal attention.

Both functions are one pass over the data with the scale fused, and neither communicates.
"""

from functools import lru_cache

import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.ops.checks import as_float, as_int, check_tensor, wrap_dim
from pymmperf.ops.segments.copy import copy_segments, is_traced

_SCALABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128)


def zigzag_shard(x: Tensor, *, rank: int, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Cut `x` into `2 * world_size` blocks along `dim`; join block `rank` and its mirror image, times `scale`."""
    rank, world_size = as_int("rank", rank), as_int("world_size", world_size, minimum=1)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, {world_size}), got {rank}")
    return _reorder(x, rank, world_size, dim, scale)


def zigzag_restore(x: Tensor, *, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Put all ranks' shards, joined along `dim` in rank order, back in sequence order, times `scale`."""
    return _reorder(x, None, as_int("world_size", world_size, minimum=1), dim, scale)


def _unit_table(rank: int | None, world_size: int) -> list[list[int]]:
    """The run table for blocks of one row: of a shard, or with no rank, of the restore."""
    last = 2 * world_size - 1
    sources = [*range(0, last, 2), *range(last, 0, -2)] if rank is None else [rank, last - rank]
    return [[source, target, 1] for target, source in enumerate(sources)]


def _table(rank: int | None, world_size: int, block: int) -> Tensor:
    return torch.tensor(_unit_table(rank, world_size), device="cpu") * block


_cached_table = lru_cache(maxsize=256)(_table)


def _reorder(x: Tensor, rank: int | None, world_size: int, dim: int, scale: float) -> Tensor:
    check_tensor("x", x)
    dim, scale = wrap_dim(dim, x.dim()), as_float("scale", scale)
    if x.dtype not in _SCALABLE and scale != 1:
        raise TypeError(f"scale={scale} needs a floating-point x, got {x.dtype}")
    length = x.shape[dim]
    if length % (2 * world_size):
        raise ValueError(
            f"x has length {length} along dim {dim}, which is not a multiple of 2 * world_size = {2 * world_size}"
        )
    block = length // (2 * world_size)
    table = (_table if is_traced(x) else _cached_table)(rank, world_size, block)
    rows = length if rank is None else 2 * block
    return copy_segments(x, table, dim, 1, [rows], 0, scale, False, requested_backend())
