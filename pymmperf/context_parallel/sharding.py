"""`SequenceSharding`: how a sequence is shared among context-parallel ranks, and its split and gather."""

import math
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.documents import document_bounds
from pymmperf.context_parallel.orders import divide_sequence
from pymmperf.distributed.division import Division
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.distributed.scatter_gather import Axis, gather, scatter
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_float,
    as_int,
    as_int_array,
    check_choice,
    check_tensor,
    check_token_count,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.lengths import near_equal_sizes
from pymmperf.ops.segments import as_fill

Order = Literal["contiguous", "zigzag", "hybrid"]


class SequenceSharding:
    """Which of a sequence's `length` tokens each rank of `group` holds. Every rank builds it from the same values.

    Building it does not communicate, and its collectives exchange no sizes. The default gradient scales suit
    parameter gradients that are averaged over the group, as DDP and FSDP2 do: on shards, a gradient is the number
    of ranks times that of one process. Under torch.compile, the methods run eagerly.

    Args:
        group: a process group or DeviceMesh. None is no context parallelism: this rank alone.
        order: "contiguous" splits the sequence into near-equal slices. "zigzag" pads each document to a multiple of
            2 * ranks blocks, and gives rank r block r and its mirror image. "hybrid" makes zigzag shards for
            ranks / `ulysses_size` rings, and splits each contiguously among `ulysses_size` consecutive ranks.
        cu_seqlens: the bounds of packed documents, from 0 to `length`.
        sizes: for "contiguous", the length of each rank's slice, padding included.
        pad_multiple: also pads each document to a multiple of this.

    Raises:
        ValueError: on this rank alone, if the options do not fit each other, the length or the group. `check` finds
            options that differ between ranks.

    Example:
        >>> sharding = pymmperf.SequenceSharding(5, None, pad_multiple=4)
        >>> shard = sharding.split(torch.arange(5), dim=0, fill=-1)
        >>> shard.tolist(), sharding.gather(shard, dim=0).tolist()
        ([0, 1, 2, 3, 4, -1, -1, -1], [0, 1, 2, 3, 4])
    """

    @run_eagerly
    def __init__(
        self,
        length: int,
        group: GroupLike,
        *,
        order: Order = "contiguous",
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
        self.bounds = None if cu_seqlens is None else document_bounds(cu_seqlens, self.length)
        self.division, self._padded_bounds = _plan(
            (0, self.length) if self.bounds is None else tuple(self.bounds.tolist()),
            self.group.size(),
            rings,
            None if sizes is None else tuple(as_int_array("sizes", sizes).tolist()),
            as_int("pad_multiple", pad_multiple, minimum=1),
        )
        self._options = {"order": order, "ulysses_size": ulysses_size, "pad_multiple": pad_multiple}

    def __setstate__(self, state: dict[str, Any]) -> None:
        renamed = {"_bounds": "bounds", "_division": "division"}  # Release 0.1.0 pickled these names.
        vars(self).update({"_options": {}} | {renamed.get(name, name): value for name, value in state.items()})

    @property
    def sizes(self) -> list[int]:
        """The length of each rank's shard, padding included."""
        return self.division.sizes.tolist()

    @property
    def padded_cu_seqlens(self) -> Tensor:
        """The documents' bounds after padding, in int32 on the CPU, as ring attention kernels take them."""
        if self._padded_bounds[-1] >= 2**31:
            raise ValueError(f"the padded sequence has {self._padded_bounds[-1]} tokens, more than int32 holds")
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
        """Take this rank's shard of the whole sequence. The forward pass makes no collective.

        Args:
            x: [..., length, ...], with the tokens at `dim`.
            gather_gradient: all-gather the gradient, so that it is whole on every rank. Otherwise it is 0 for other
                ranks' tokens.
            gradient_scale: multiplies the gradient. The default is 1, or 1 / ranks with `gather_gradient`.

        Returns:
            [..., sizes[rank], ...], padded with `fill`.

        Raises:
            ValueError: on this rank alone, if `x` has another length.
        """
        axis, fill = Axis(self.check_whole("x", x, dim), self.division, self.group), as_fill(fill, x.dtype)
        scale = _scale_or(gradient_scale, 1 / self.group.size() if gather_gradient else 1)
        return scatter(x, axis, fill=fill, gather_gradient=bool(gather_gradient), gradient_scale=scale)

    @run_eagerly
    def gather(
        self, x: Tensor, *, dim: int = 1, sum_gradient: bool = False, gradient_scale: float | None = None
    ) -> Tensor:
        """Join the ranks' shards in one all-gather.

        Args:
            x: [..., sizes[rank], ...], with the tokens at `dim`.
            sum_gradient: add up the ranks' gradients in one all-to-all. Set it if the ranks use the result differently,
                as attention does with gathered keys. Otherwise each keeps its own part of the gradient.
            gradient_scale: multiplies the gradient. The default is the number of ranks, or 1 with `sum_gradient`.

        Returns:
            [..., length, ...], in order and without padding.

        Raises:
            ValueError: on this rank alone, if `x` is not as long as its shard.
        """
        axis = Axis(self.check_shard("x", x, dim), self.division, self.group)
        scale = _scale_or(gradient_scale, 1 if sum_gradient else self.group.size())
        return gather(x, axis, sum_gradient=sum_gradient, gradient_scale=scale)

    def check(self) -> None:
        """Compare the ranks' shardings, in one metadata all-gather.

        Raises:
            ValueError: on all ranks, with the name of the argument that differs.
        """
        with all_gather_metadata(self.group, "the sharding's group") as metadata:
            metadata.same.update(length=self.length, **self._options)
            layout = np.concatenate([self.division.sizes, self.division.runs.ravel(), np.unique(self.bounds_over())])
            metadata.same_data["sizes and cu_seqlens"] = layout

    def bounds_over(self, rows: int = 1) -> IntArray:
        """Return the bounds of the documents in that many sequences, laid end to end."""
        return document_bounds(self.bounds, self.length, rows)

    def check_bounds(self, name: str, cu_seqlens: Integers, rows: int = 1) -> None:
        if len(differing := np.setxor1d(self.bounds_over(rows), document_bounds(cu_seqlens, self.length, rows))):
            raise ValueError(f"{name} differs from the sharding's cu_seqlens: only one has a bound at {differing[0]}")

    def check_whole(self, name: str, x: Tensor, dim: int) -> int:
        check_tensor(name, x)
        if x.shape[dim := wrap_dim(dim, x.dim())] != self.length:
            raise ValueError(f"{name} has length {x.shape[dim]} along dim {dim}, but the sequence has {self.length}")
        return dim

    def check_shard(self, name: str, x: Tensor, dim: int) -> int:
        check_tensor(name, x)
        if x.shape[dim := wrap_dim(dim, x.dim())] != (size := self.division.sizes[self.group.rank()]):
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
    """Return the division and the padded bounds. Shardings of one shape share them, and so their tables."""
    multiple = math.lcm(pad_multiple, 2 * rings if rings > 1 else 1)
    check_token_count("the sequence", bounds[-1])
    check_token_count("pad_multiple", pad_multiple)  # These two keep the sums below within int64.
    padded_bounds = np.append(0, np.cumsum(-(-np.diff(bounds) // multiple) * multiple))
    check_token_count("the padded sequence", padded_length := int(padded_bounds[-1]))
    if sizes is None:
        shard_sizes = np.tile(near_equal_sizes(padded_length // rings, ranks // rings), rings)
    elif len(shard_sizes := np.array(sizes, dtype=np.int64)) != ranks:
        raise ValueError(f"sizes has {len(sizes)} entries, but the group has {ranks} ranks")
    elif (total := checked_total("sizes", shard_sizes)) != padded_length:
        raise ValueError(f"sizes add up to {total}, but the sequence has {padded_length} tokens, padding included")
    return divide_sequence(np.array(bounds), padded_bounds, rings, shard_sizes), padded_bounds
