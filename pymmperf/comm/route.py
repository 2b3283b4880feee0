"""`Route`: move ragged items between ranks and back, differentiably."""

from functools import cached_property

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf.comm.delivery import Cut, Delivery, Parcels, Trip
from pymmperf.ops.checks import IntArray, Integers, as_int_array, check_ranks, checked_total, wrap_dim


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
        arriving = np.flatnonzero(self._destinations == group.rank())
        self._received = _frozen(arriving[np.argsort(self._owners[arriving], kind="stable")])

    @property
    def received(self) -> IntArray:
        """The items in this rank's result of `send`, in order: by owner, then by index."""
        return self._received

    def send(self, x: Tensor, lengths: Integers, *, dim: int = 0) -> Tensor:
        """From this rank's own items, joined along `dim` in index order, to the items it receives."""
        cut = self._check(x, lengths, dim, self._owned)
        return Trip(self._outward, lambda: self._homeward)([x], [cut])[0] if self._moves_items else x

    def send_back(self, x: Tensor, lengths: Integers, *, dim: int = 0) -> Tensor:
        """From results for the received items to results for this rank's own. `lengths` may differ from `send`'s."""
        cut = self._check(x, lengths, dim, self._received)
        return Trip(self._homeward, lambda: self._outward)([x], [cut])[0] if self._moves_items else x

    @cached_property
    def _outward(self) -> Delivery:
        parcels = Parcels(np.arange(len(self._owners)), self._owners, self._destinations)
        return Delivery(parcels, self._owned, self._received, self._group)

    @cached_property
    def _homeward(self) -> Delivery:
        parcels = Parcels(np.arange(len(self._owners)), self._destinations, self._owners)
        return Delivery(parcels, self._received, self._owned, self._group)

    def _check(self, x: Tensor, lengths: Integers, dim: int, held: IntArray) -> Cut:
        rows, dim = as_int_array("lengths", lengths), wrap_dim(dim, x.dim())
        if len(rows) != len(self._owners):
            raise ValueError(f"lengths has {len(rows)} entries, but the route has {len(self._owners)} items")
        checked_total("lengths", rows)
        if x.shape[dim] != rows[held].sum():
            raise ValueError(
                f"x has {x.shape[dim]} rows along dim {dim}, but this rank's items have {rows[held].sum()}"
            )
        return Cut(dim, rows.copy())  # The backward pass reads it later.
