"""The zigzag order of context parallelism, which gives every rank the same amount of causal attention.

Both functions are one pass over the data with the scale fused, and neither communicates.
"""

from functools import lru_cache
from typing import Any

from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.backend.kernels import check_scalable
from pymmperf.ops.checks import as_float, as_int, as_world_size, check_tensor, holds, is_traced, wrap_dim
from pymmperf.ops.segments import tables
from pymmperf.ops.segments.copy import copy_segments


def zigzag_blocks(rank: Any, world_size: int) -> list[Any]:
    """Return the two of `2 * world_size` blocks that a rank holds. `rank` may be an array."""
    return [rank, 2 * world_size - 1 - rank]


def zigzag_shard(x: Tensor, *, rank: int, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Split `x` into `2 * world_size` blocks along `dim`, and join block `rank` and its mirror image.

    Args:
        x: [..., length, ...], where the length is a multiple of `2 * world_size`.
        scale: multiplies the result in the same pass.

    Returns:
        A new tensor [..., length / world_size, ...]. It is differentiable, and makes no collective.

    Raises:
        ValueError: if the length does not divide, or `rank` is outside the world.

    Example:
        >>> pymmperf.zigzag_shard(torch.arange(8), rank=0, world_size=2)
        tensor([0, 1, 6, 7])
    """
    rank, world_size = as_int("rank", rank), as_world_size("world_size", world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, {world_size}), got {rank}")
    return _reorder(x, rank, world_size, dim, scale)


def zigzag_restore(x: Tensor, *, world_size: int, dim: int = 0, scale: float = 1) -> Tensor:
    """Put all ranks' zigzag shards back in sequence order.

    Args:
        x: [..., length, ...], the shards joined along `dim` in rank order.
        scale: multiplies the result in the same pass.

    Returns:
        A new tensor of the same shape. It is differentiable, and makes no collective.

    Raises:
        ValueError: if the length is not a multiple of `2 * world_size`.

    Example:
        >>> pymmperf.zigzag_restore(torch.tensor([0, 1, 6, 7, 2, 3, 4, 5]), world_size=2)
        tensor([0, 1, 2, 3, 4, 5, 6, 7])
    """
    return _reorder(x, None, as_world_size("world_size", world_size), dim, scale)


def _reorder(x: Tensor, rank: int | None, world_size: int, dim: int, scale: float) -> Tensor:
    check_tensor("x", x)
    dim, scale = wrap_dim(dim, x.dim()), as_float("scale", scale)
    check_scalable(x, scale)
    length = x.shape[dim]
    traced, divides = is_traced(x), length % (2 * world_size) == 0
    if not (holds(divides) if traced else divides):
        raise ValueError(
            f"x has length {length} along dim {dim}, which is not a multiple of 2 * world_size = {2 * world_size}"
        )
    backend = requested_backend()
    key = backend, rank, world_size, length
    # A tracing mode may have wrapped a kept table.
    if traced or type(table := _kept_table(*key)) is not Tensor:
        table = _table(traced, *key)
    rows = length if rank is None else length // world_size
    return copy_segments(x, table, dim, 1, [rows], 0, scale, False, backend)


def _table(traced: bool, backend: str, rank: int | None, world_size: int, length: int) -> Tensor:
    """Return the table of one rank's shard, or with no rank, that of the restore."""
    block = length // (2 * world_size)
    if rank is None:
        blocks = [0] * (2 * world_size)
        for owner in range(world_size):
            front, back = zigzag_blocks(owner, world_size)
            blocks[front], blocks[back] = 2 * owner, 2 * owner + 1
    else:
        blocks = zigzag_blocks(rank, world_size)
    return tables.take(traced, backend, [index * block for index in blocks], [block] * len(blocks), length)[0]


@lru_cache(maxsize=256)
def _kept_table(backend: str, rank: int | None, world_size: int, length: int) -> Tensor:
    return _table(False, backend, rank, world_size, length)
