"""`SequenceSharding`: how a sequence is shared among context-parallel ranks, and its split and gather."""

import math
import zlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend.flag import requested_backend
from pymmperf.context_parallel.division import Division, with_rows
from pymmperf.context_parallel.documents import document_bounds
from pymmperf.context_parallel.orders import divide_sequence
from pymmperf.context_parallel.transfer import transfer
from pymmperf.distributed.collectives import all_gather_equal, all_to_all_flat
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.distributed.tensor_meta import resized
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_float,
    as_int,
    as_int_array,
    check_choice,
    check_tensor,
    checked_total,
    first_true,
    wrap_dim,
)
from pymmperf.ops.lengths import near_equal_sizes
from pymmperf.ops.segments import as_fill


class SequenceSharding:
    """Which of a sequence's `length` tokens each rank of `group` holds. Every rank builds it from the same values.

    Building it does not communicate, and its collectives exchange no sizes. The default gradient scales suit
    parameter gradients that are averaged over the group, as DDP and FSDP2 do: on shards, a gradient is the number
    of ranks times that of one process. Under torch.compile, the methods run eagerly.

    Args:
        group: a process group or DeviceMesh. None is no context parallelism: this rank alone.
        order: "contiguous" cuts the sequence into near-equal slices. "zigzag" pads each document to a multiple of
            2 * ranks blocks, and gives rank r block r and its mirror image. "hybrid" makes zigzag shards for
            ranks / `ulysses_size` rings, and cuts each contiguously among `ulysses_size` consecutive ranks.
        cu_seqlens: the bounds of packed documents, from 0 to `length`.
        sizes: for "contiguous", the length of each rank's slice, padding included.
        pad_multiple: also pads each document to a multiple of this.
    """

    @run_eagerly
    def __init__(
        self,
        length: int,
        group: GroupLike,
        *,
        order: str = "contiguous",
        cu_seqlens: Integers | None = None,
        sizes: Integers | None = None,
        ulysses_size: int | None = None,
        pad_multiple: int = 1,
    ) -> None:
        self.group = SOLO if group is None else resolve_group(group)
        self.length = as_int("length", length, minimum=0)
        rings = _count_rings(order, self.group.size(), ulysses_size)
        if sizes is not None and order != "contiguous":
            raise ValueError(f"sizes needs order='contiguous', got order={order!r}")
        self._bounds = None if cu_seqlens is None else document_bounds(cu_seqlens, self.length)
        self._division, self._padded_bounds = _plan(
            (0, self.length) if self._bounds is None else tuple(self._bounds.tolist()),
            self.group.size(),
            rings,
            None if sizes is None else tuple(as_int_array("sizes", sizes).tolist()),
            as_int("pad_multiple", pad_multiple, minimum=1),
        )

    @property
    def sizes(self) -> list[int]:
        """The length of each rank's shard, padding included."""
        return self._division.sizes.tolist()

    @property
    def padded_cu_seqlens(self) -> Tensor:
        """The documents' bounds after padding, in int32 on the CPU, as ring attention kernels take them."""
        return torch.tensor(self._padded_bounds, dtype=torch.int32, device="cpu")

    @run_eagerly
    def split(
        self,
        x: Tensor,
        *,
        dim: int = 1,
        fill: float = 0,
        gather_gradient: bool = False,
        gradient_scale: float | None = None,
    ) -> Tensor:
        """This rank's shard of the whole sequence `x`, padded with `fill`.

        The gradient of `x` is 0 for other ranks' tokens, so nothing communicates; `gradient_scale` defaults to 1.
        With `gather_gradient`, every rank gets the whole gradient, and the scale defaults to 1 / ranks.
        """
        dim = self._check_whole("x", x, dim)
        division, rank, backend = self._division, self.group.rank(), requested_backend()
        fill = as_fill(fill, x.dtype)
        scale = _scale_or(gradient_scale, 1 / self.group.size() if gather_gradient else 1)

        def backward(gradient: Tensor) -> Tensor:
            if gather_gradient:
                return self._collect(gradient, dim, scale, backend)
            return division.place_shard(gradient, rank, dim, scale, backend)

        return transfer(x, lambda whole: division.shard(whole, rank, dim, fill, 1.0, backend), backward)

    @run_eagerly
    def gather(
        self, x: Tensor, *, dim: int = 1, sum_gradient: bool = False, gradient_scale: float | None = None
    ) -> Tensor:
        """The whole sequence, in order and without padding, from each rank's shard `x`.

        If all ranks do the same with the result, each keeps its own part of the gradient, and `gradient_scale`
        defaults to the number of ranks. If they use it differently, as attention does with gathered keys, set
        `sum_gradient`: the ranks' gradients are then added up, and the scale defaults to 1.
        """
        dim = self._check_shard("x", x, dim)
        division, group, backend, shape = self._division, self.group, requested_backend(), x.shape
        scale = _scale_or(gradient_scale, 1 if sum_gradient else group.size())

        def backward(gradient: Tensor) -> Tensor:
            if not sum_gradient:
                return division.shard(gradient, group.rank(), dim, 0, scale, backend)
            sent, received = division.block_sizes(shape, dim), [shape.numel()] * group.size()
            parts = all_to_all_flat(division.cut(gradient, dim, backend), sent, received, group)
            total = parts.view(group.size(), *shape).sum(0)
            return total if scale == 1 else total.mul_(scale)

        return transfer(x, lambda shard: self._collect(shard, dim, 1.0, backend), backward)

    def check(self) -> None:
        """Raise on all ranks unless they built the same sharding, in one exchange of sizes."""
        own = zlib.crc32(self._division.runs.tobytes() + self._division.sizes.tobytes())
        checksums = np.concatenate(SizeExchange(self.group).gather(lambda: [own]))
        if (rank := first_true(checksums != checksums[0])) is not None:
            raise ValueError(f"a sharding needs the same length, order and cu_seqlens, but ranks 0 and {rank} differ")

    def _collect(self, shard: Tensor, dim: int, scale: float, backend: str) -> Tensor:
        division, shape = self._division.evened, with_rows(shard.shape, dim, self.length)
        blocks = all_gather_equal(resized(shard, dim, int(division.sizes[0])), self.group)
        return division.join(blocks.view(-1), shape, dim, scale, backend)

    def _bounds_over(self, rows: int = 1) -> IntArray:
        """Of the documents in that many sequences, laid end to end."""
        return document_bounds(self._bounds, self.length, rows)

    def _check_bounds(self, name: str, cu_seqlens: Integers, rows: int = 1) -> None:
        if len(differing := np.setxor1d(self._bounds_over(rows), document_bounds(cu_seqlens, self.length, rows))):
            raise ValueError(f"{name} differs from the sharding's cu_seqlens: only one has a bound at {differing[0]}")

    def _check_whole(self, name: str, x: Tensor, dim: int) -> int:
        check_tensor(name, x)
        if x.shape[dim := wrap_dim(dim, x.dim())] != self.length:
            raise ValueError(f"{name} has length {x.shape[dim]} along dim {dim}, but the sequence has {self.length}")
        return dim

    def _check_shard(self, name: str, x: Tensor, dim: int) -> int:
        check_tensor(name, x)
        if x.shape[dim := wrap_dim(dim, x.dim())] != (size := self._division.sizes[self.group.rank()]):
            raise ValueError(f"{name} has length {x.shape[dim]} along dim {dim}, but this rank's shard has {size}")
        return dim


def check_sharding(sharding: object) -> None:
    if not isinstance(sharding, SequenceSharding):
        raise TypeError(f"sharding must be a SequenceSharding, got {type(sharding).__name__}")


def _scale_or(gradient_scale: float | None, default: float) -> float:
    return as_float("gradient_scale", default if gradient_scale is None else gradient_scale)


def _count_rings(order: str, ranks: int, ulysses_size: int | None) -> int:
    check_choice("order", order, ("contiguous", "zigzag", "hybrid"))
    if (order == "hybrid") != (ulysses_size is not None):
        raise ValueError(f"order='hybrid' and ulysses_size go together, got {order=} and {ulysses_size=}")
    if order != "hybrid":
        return ranks if order == "zigzag" else 1
    rings, left_over = divmod(ranks, as_int("ulysses_size", ulysses_size, minimum=1))
    if left_over:
        raise ValueError(f"ulysses_size={ulysses_size} does not divide the group's {ranks} ranks")
    return rings


@lru_cache(maxsize=16)
def _plan(
    bounds: tuple[int, ...], ranks: int, rings: int, sizes: tuple[int, ...] | None, pad_multiple: int
) -> tuple[Division, IntArray]:
    """The division and the padded bounds. Shardings of one shape share them, and so their tables."""
    multiple = math.lcm(pad_multiple, 2 * rings if rings > 1 else 1)
    padded_bounds = np.append(0, np.cumsum(-(-np.diff(bounds) // multiple) * multiple))
    padded_length = int(padded_bounds[-1])
    if sizes is None:
        shard_sizes = np.tile(near_equal_sizes(padded_length // rings, ranks // rings), rings)
    elif len(shard_sizes := np.array(sizes, dtype=np.int64)) != ranks:
        raise ValueError(f"sizes has {len(sizes)} entries, but the group has {ranks} ranks")
    elif (total := checked_total("sizes", shard_sizes)) != padded_length:
        raise ValueError(f"sizes add up to {total}, but the sequence has {padded_length} tokens, padding included")
    return divide_sequence(np.array(bounds), padded_bounds, rings, shard_sizes), padded_bounds
