"""Moving the items of several ragged tensors between ranks in one `all_to_all_single`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.collectives import all_to_all_flat, as_bytes
from pymmperf.distributed.tensor_meta import main_device
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.rank_table.balance import sum_by_rank
from pymmperf.ops.segments import take_segments


class Cut(NamedTuple):
    """How a tensor divides into items."""

    dim: int
    rows: IntArray
    """Of every item, on all ranks."""


class Parcels(NamedTuple):
    """Rank `sources[k]` gives item `items[k]` to rank `targets[k]`, which may be itself. The same on all ranks."""

    items: IntArray
    sources: IntArray
    targets: IntArray


def row_bytes(x: Tensor, dim: int) -> int:
    return math.prod(x.shape[:dim] + x.shape[dim + 1 :]) * x.element_size()


def positions_of(items: IntArray, among: IntArray) -> IntArray:
    order = np.argsort(among, kind="stable")
    return order[np.searchsorted(among, items, sorter=order)]


class Delivery:
    """One direction of an exchange: from tensors that join the items `held` to tensors that join `wanted`.

    An item may go to several ranks. If it comes several times, as every wanted item then must, the copies add up.
    Only items that change rank go through the collective, and if none does, there is no collective.
    """

    def __init__(self, parcels: Parcels, held: IntArray, wanted: IntArray, group: dist.ProcessGroup) -> None:
        items, sources, targets = parcels
        self._held, self._group = held, group
        travels = sources != targets
        self.travelling = items[travels]
        """The items that change rank, anywhere in the group, once for each trip."""

        leaving = np.flatnonzero(travels & (sources == group.rank()))
        leaving = leaving[np.argsort(targets[leaving], kind="stable")]
        self._leaving, self._leaving_to = items[leaving], targets[leaving]
        self._leaving_positions = positions_of(self._leaving, held)
        mine = np.flatnonzero(targets == group.rank())
        arriving = mine[travels[mine]]
        arriving = arriving[np.argsort(sources[arriving], kind="stable")]
        self._arriving, self._arriving_from = items[arriving], sources[arriving]

        self._copies = len(mine) // len(wanted) if len(wanted) else 1
        parts = mine[np.argsort(positions_of(items[mine], wanted), kind="stable")].reshape(-1, self._copies).T.ravel()
        # Each part of the result is an index into the held items followed by the arriving ones.
        self._parts = np.empty(len(parts), dtype=np.int64)
        self._parts[~travels[parts]] = positions_of(items[parts[~travels[parts]]], held)
        self._parts[travels[parts]] = len(held) + positions_of(parts[travels[parts]], arriving)

    def bytes_moved(self, tensors: Sequence[Tensor], cuts: Sequence[Cut]) -> int:
        """By all ranks together."""
        pairs = zip(tensors, cuts, strict=True)
        return sum(row_bytes(x, cut.dim) * int(cut.rows[self.travelling].sum()) for x, cut in pairs)

    def run(self, tensors: Sequence[Tensor], cuts: Sequence[Cut]) -> list[Tensor]:
        """New contiguous tensors. Not differentiable."""
        arrivals = self._exchange(tensors, cuts) if len(self.travelling) else [None] * len(tensors)
        return [self._assemble(*each) for each in zip(tensors, arrivals, cuts, strict=True)]

    def _exchange(self, tensors: Sequence[Tensor], cuts: Sequence[Cut]) -> Sequence[Tensor | None]:
        ranks, device = self._group.size(), main_device(tensors)
        packed, sent, received = [], [], []
        for x, (dim, rows) in zip(tensors, cuts, strict=True):
            starts = starts_of(rows[self._held])[self._leaving_positions]
            leaving = take_segments(x, starts, rows[self._leaving], dim=dim)
            packed.append(as_bytes(leaving.movedim(dim, 0)).to(device))
            sent.append(sum_by_rank(rows[self._leaving], self._leaving_to, ranks) * row_bytes(x, dim))
            received.append(sum_by_rank(rows[self._arriving], self._arriving_from, ranks) * row_bytes(x, dim))
        sent_bytes, received_bytes = np.stack(sent), np.stack(received)  # [tensors, ranks]

        if len(packed) > 1:
            starts = starts_of(sent_bytes.ravel()).reshape(sent_bytes.shape)
            packed = [take_segments(torch.cat(packed), starts.T.ravel(), sent_bytes.T.ravel())]
        arrived = [all_to_all_flat(packed[0], sent_bytes.sum(0).tolist(), received_bytes.sum(0).tolist(), self._group)]
        if len(tensors) > 1:
            starts = starts_of(received_bytes.T.ravel()).reshape(ranks, -1).T
            arrived = [take_segments(arrived[0], *runs) for runs in zip(starts, received_bytes, strict=True)]

        def unpack(raw: Tensor, like: Tensor, cut: Cut) -> Tensor:
            shape = int(cut.rows[self._arriving].sum()), *like.shape[: cut.dim], *like.shape[cut.dim + 1 :]
            rows = raw.to(like.device).view(like.dtype).view(shape) if len(raw) else like.new_empty(shape)
            return rows.movedim(0, cut.dim)

        return [unpack(*each) for each in zip(arrived, tensors, cuts, strict=True)]

    def _assemble(self, x: Tensor, arrived: Tensor | None, cut: Cut) -> Tensor:
        dim, rows = cut
        lengths = rows[np.concatenate([self._held, self._arriving])]
        starts, lengths, own_rows = starts_of(lengths)[self._parts], lengths[self._parts], x.shape[dim]
        if arrived is None or len(self._arriving) == 0:
            result = take_segments(x, starts, lengths, dim=dim)
        else:
            is_own = self._parts < len(self._held)
            begins_run = np.append(True, (starts[1:] != (starts + lengths)[:-1]) | (is_own[1:] != is_own[:-1]))
            firsts = np.flatnonzero(begins_run)
            runs = zip(is_own[firsts], starts[firsts].tolist(), np.add.reduceat(lengths, firsts).tolist(), strict=True)
            views = [x.narrow(dim, at, n) if own else arrived.narrow(dim, at - own_rows, n) for own, at, n in runs]
            result = torch.cat(views, dim).contiguous()
        if self._copies > 1:
            result = result.unflatten(dim, (self._copies, result.shape[dim] // self._copies)).sum(dim)
        return result


@dataclass(frozen=True)
class Trip:
    """A delivery, and how gradients come back from it."""

    forward: Delivery
    backward: Callable[[], Delivery]
    gradient_scale: float = 1.0

    def __call__(self, tensors: Sequence[Tensor], cuts: Sequence[Cut], anchors: Sequence[Tensor] = ()) -> list[Tensor]:
        """Differentiable. Every rank passes the same kinds of tensor, requiring a gradient or not.

        Using one result is enough to take part in the backward pass; the others then send zeros, as do `anchors`.
        """
        return list(_Travel.apply(self, list(cuts), *tensors, *anchors)) if tensors else []


class _Travel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, cuts: list[Cut], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = trip.forward.run(tensors[: len(cuts)], cuts)
        ctx.trip, ctx.cuts = trip, cuts
        ctx.anchors = [(x.shape, x.new_zeros(())) for x in tensors[len(cuts) :]]
        ctx.mark_non_differentiable(*(y for y, x in zip(results, tensors, strict=False) if not x.requires_grad))
        # Activation checkpointing recomputes up to the last saved tensor, once the first is needed. Saving one here
        # makes every rank repeat this exchange, and before its backward one, whatever else the ranks have saved.
        ctx.save_for_backward(torch.empty(0))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        trip, needed = ctx.trip, [index for index in range(len(gradients)) if ctx.needs_input_grad[2 + index]]
        opposite = Trip(trip.backward(), lambda: trip.forward)
        returned = opposite([gradients[index] for index in needed], [ctx.cuts[index] for index in needed])
        if trip.gradient_scale != 1:
            returned = [gradient * trip.gradient_scale for gradient in returned]
        by_index = dict(zip(needed, returned, strict=True))
        return (
            None,
            None,
            *map(by_index.get, range(len(gradients))),
            *(zero.expand(shape) for shape, zero in ctx.anchors),
        )
