"""`Route`: move ragged items between ranks and back, differentiably."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.ops.checks import IntArray, Integers, as_int_array, check_ranks, checked_total, wrap_dim
from pymmperf.ops.rank_table.balance import sum_by_rank
from pymmperf.ops.segments import take_segments


def _frozen(array: IntArray) -> IntArray:
    array = array.copy()
    array.flags.writeable = False
    return array


class Route:
    """An immutable plan that sends item i from rank `owners[i]` of `group` to rank `destinations[i]`.

    Every rank builds it from the same lists, and makes the same calls with the same `lengths`: the rows of every
    item, on all ranks. A rank with no items passes an empty tensor. For the backward pass, either all ranks pass
    a tensor that requires a gradient or none does, and each uses its result. A Route exchanges no sizes, so
    callers check their tensors earlier, in a `SizeExchange`.
    """

    def __init__(self, owners: Integers, destinations: Integers, group: dist.ProcessGroup) -> None:
        self._owners = _frozen(as_int_array("owners", owners))
        self._destinations = _frozen(as_int_array("destinations", destinations))
        self._group = group
        if len(self._owners) != len(self._destinations):
            raise ValueError(f"owners has {len(self._owners)} entries, but destinations has {len(self._destinations)}")
        check_ranks("owners", self._owners, group.size())
        check_ranks("destinations", self._destinations, group.size())
        self._moves_items = bool((self._owners != self._destinations).any())
        self._owned = np.flatnonzero(self._owners == group.rank())
        self._departure_order = np.argsort(self._destinations[self._owned], kind="stable")
        arriving = np.flatnonzero(self._destinations == group.rank())
        self._received = _frozen(arriving[np.argsort(self._owners[arriving], kind="stable")])

    @property
    def received(self) -> IntArray:
        """The items in this rank's result of `send`, in order: by owner, then by index."""
        return self._received

    def send(self, x: Tensor, lengths: Integers, *, dim: int = 0) -> Tensor:
        """From this rank's own items, joined along `dim` in index order, to the items it receives."""
        rows, dim = self._check(x, lengths, dim, self._owned)
        if not self._moves_items:
            return x
        departing = _reorder(x.movedim(dim, 0), rows[self._owned], self._departure_order)
        return _AllToAll.apply(departing, *self._splits(rows), self._group).movedim(0, dim)

    def send_back(self, x: Tensor, lengths: Integers, *, dim: int = 0) -> Tensor:
        """From results for the received items to results for this rank's own. `lengths` may differ from `send`'s."""
        rows, dim = self._check(x, lengths, dim, self._received)
        if not self._moves_items:
            return x
        sent, received = self._splits(rows)
        returned = _AllToAll.apply(x.movedim(dim, 0), received, sent, self._group)
        order = self._departure_order
        return _reorder(returned, rows[self._owned[order]], np.argsort(order)).movedim(0, dim)

    def _check(self, x: Tensor, lengths: Integers, dim: int, held: IntArray) -> tuple[IntArray, int]:
        rows, dim = as_int_array("lengths", lengths), wrap_dim(dim, x.dim())
        if len(rows) != len(self._owners):
            raise ValueError(f"lengths has {len(rows)} entries, but the route has {len(self._owners)} items")
        checked_total("lengths", rows)
        if x.shape[dim] != rows[held].sum():
            raise ValueError(
                f"x has {x.shape[dim]} rows along dim {dim}, but this rank's items have {rows[held].sum()}"
            )
        return rows, dim

    def _splits(self, rows: IntArray) -> tuple[list[int], list[int]]:
        """The rows that `send` gives to each rank, and gets from each rank."""
        ranks = self._group.size()
        sent = sum_by_rank(rows[self._owned], self._destinations[self._owned], ranks)
        received = sum_by_rank(rows[self._received], self._owners[self._received], ranks)
        return sent.tolist(), received.tolist()


def _reorder(x: Tensor, lengths: IntArray, order: IntArray) -> Tensor:
    if (order[1:] > order[:-1]).all():
        return x
    return take_segments(x, (np.cumsum(lengths) - lengths)[order], lengths[order])


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.opposite = (received, sent, group)
        result = x.new_empty(sum(received), *x.shape[1:])
        row_bytes = math.prod(x.shape[1:]) * x.element_size()
        dist.all_to_all_single(_as_bytes(result, row_bytes), _as_bytes(x, row_bytes), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.opposite), None, None, None


def _as_bytes(x: Tensor, row_bytes: int) -> Tensor:
    """Back ends refuse some dtypes (gloo: int16 and float8), but all move bytes."""
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none counts as contiguous with any stride, which a dtype view refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).view(len(x), row_bytes)
