"""`Route`: move ragged items between ranks and back, differentiably."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.delivery import Cut, Delivery, Parcels, Trip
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

    def __init__(
        self,
        owners: Integers,
        destinations: Integers,
        group: dist.ProcessGroup,
        order: Sequence[np.ndarray] | None = None,
    ) -> None:
        """Received items are sorted by the keys of `order`, last key first, then by index; by default by owner."""
        self._owners = _frozen(as_int_array("owners", owners))
        self._destinations = _frozen(as_int_array("destinations", destinations))
        self._group = group
        if len(self._owners) != len(self._destinations):
            raise ValueError(f"owners has {len(self._owners)} entries, but destinations has {len(self._destinations)}")
        check_ranks("owners", self._owners, group.size())
        check_ranks("destinations", self._destinations, group.size())
        self._owned = np.flatnonzero(self._owners == group.rank())
        arriving = np.flatnonzero(self._destinations == group.rank())
        self._received = _frozen(arriving[np.lexsort([keys[arriving] for keys in order or [self._owners]])])
        self._changes_rows = bool((self._owners != self._destinations).any()) or order is not None

    @property
    def received(self) -> IntArray:
        """The items in this rank's result of `send`, in order."""
        return self._received

    def send(self, x: Tensor, lengths: Integers, *, dim: int = 0) -> Tensor:
        """From this rank's own items, joined along `dim` in index order, to the items it receives."""
        return self.send_all([x], [lengths], dim=dim)[0]

    def send_all(self, tensors: Sequence[Tensor], lengths: Sequence[Integers], *, dim: int = 0) -> list[Tensor]:
        """Several tensors in one collective."""
        cuts = [self._check(x, rows, dim, self._owned) for x, rows in zip(tensors, lengths, strict=True)]
        return Trip(self._outward, lambda: self._homeward)(tensors, cuts) if self._changes_rows else list(tensors)

    def send_back_all(self, tensors: Sequence[Tensor], lengths: Sequence[Integers], *, dim: int = 0) -> list[Tensor]:
        """From results for the received items to results for this rank's own. `lengths` may differ from `send`'s."""
        cuts = [self._check(x, rows, dim, self._received) for x, rows in zip(tensors, lengths, strict=True)]
        return Trip(self._homeward, lambda: self._outward)(tensors, cuts) if self._changes_rows else list(tensors)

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
