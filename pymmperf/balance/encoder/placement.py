"""Which replica of the encoder takes each item, and the trips there and back.

A replica is the ranks that hold the same items: one rank, or with tensor, context or pipeline parallelism, several.
"""

from functools import partial

import numpy as np
import torch.distributed as dist

from pymmperf.balance.costs import FloatArray, as_integer_costs
from pymmperf.distributed.delivery import Delivery, Parcels, Trip
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.rank_table import plan_balance
from pymmperf.ops.rank_table.balance import turns_of


def _replica_by_rank(ranks: IntArray, group_size: int) -> IntArray:
    """From ranks [replicas, ...]; -1 for the others."""
    replicas = np.full(group_size, -1)
    replicas[ranks.reshape(len(ranks), -1)] = np.arange(len(ranks))[:, None]
    return replicas


class Placement:
    """`owner_ranks` and `encoder_ranks` arrange the ranks of `group` as [pp, dp, cp, tp].

    Items belong to the owners' first stage. Inputs go to every stage of the encoder, and features come from its last.
    """

    def __init__(self, owner_ranks: IntArray, encoder_ranks: IntArray, group: dist.ProcessGroup) -> None:
        self.exchange, self.owners = SizeExchange(group), owner_ranks[0]
        self._stages, self._encoders = encoder_ranks, encoder_ranks.swapaxes(0, 1)
        self.encoder_count = len(self._encoders)
        self.speakers = encoder_ranks[-1, :, 0, 0]
        """A rank with the output, for each replica of the encoder."""
        self.is_pipelined = len(encoder_ranks) > 1
        self.last_stage = np.isin(np.arange(group.size()), encoder_ranks[-1])
        self.is_data_parallel = len(self.owners) == group.size() and np.array_equal(owner_ranks, encoder_ranks)
        encoder_by_rank = _replica_by_rank(self._encoders, group.size())
        self.encoder = int(encoder_by_rank[group.rank()])
        self.owner = int(_replica_by_rank(self.owners, group.size())[group.rank()])
        """This rank's replica among the owners, or -1 on a later stage."""
        nearby = [np.unique(encoder_by_rank[ranks]) for ranks in self.owners]
        self._nearby, self._nearby_counts = np.concatenate(nearby), np.array([len(found) for found in nearby])

    @property
    def group(self) -> dist.ProcessGroup:
        return self.exchange.group

    @classmethod
    def data_parallel(cls, group: dist.ProcessGroup) -> "Placement":
        ranks = np.arange(group.size()).reshape(1, -1, 1, 1)
        return cls(ranks, ranks, group)

    def unbalanced(self, owners: IntArray) -> IntArray:
        """Each owner deals its items in turn to the encoder replicas on its own ranks. `owners` is sorted."""
        return self._nearby[starts_of(self._nearby_counts)[owners] + turns_of(owners) % self._nearby_counts[owners]]

    def balanced(self, start: IntArray, costs: FloatArray, sizes: IntArray, tolerance: float) -> IntArray:
        plan = plan_balance(as_integer_costs(costs), start, self.encoder_count, sizes=sizes, tolerance=tolerance)
        gains_enough = int(plan.loads_after.max()) * (1 + tolerance) < int(plan.loads_before.max())
        return plan.destinations.numpy() if gains_enough else start

    def loads(self, costs: FloatArray, encoders: IntArray) -> FloatArray:
        return np.bincount(encoders, costs, self.encoder_count).astype(np.float64)

    def outward(self, owners: IntArray, encoders: IntArray) -> Trip:
        own, encoded = np.flatnonzero(owners == self.owner), np.flatnonzero(encoders == self.encoder)
        return Trip(
            self._delivery(self.owners, owners, self._encoders, encoders, own, encoded, False),
            partial(self._delivery, self._stages[0], encoders, self.owners, owners, encoded, own, True),
            self._gradient_scale(self.owners, self._stages[0]),
        )

    def homeward(self, owners: IntArray, encoders: IntArray) -> Trip:
        own = np.flatnonzero(owners == self.owner)
        encoded = np.flatnonzero((encoders == self.encoder) & self.last_stage[self.group.rank()])
        return Trip(
            self._delivery(self._stages[-1], encoders, self.owners, owners, encoded, own, False),
            partial(self._delivery, self.owners, owners, self._stages[-1], encoders, own, encoded, True),
            self._gradient_scale(self._stages[-1], self.owners),
        )

    @staticmethod
    def _gradient_scale(producers: IntArray, consumers: IntArray) -> float:
        """Each side averages its parameters' gradients over its own dp·cp ranks.

        A consumer's tensor-parallel ranks have the same gradient, and the mean over its context-parallel ranks is
        that of its loss. So one copy is summed for each of the latter.
        """
        return len(producers) / (len(consumers) * consumers.shape[1])

    def _delivery(
        self,
        givers: IntArray,
        giver_of: IntArray,
        takers: IntArray,
        taker_of: IntArray,
        held: IntArray,
        wanted: IntArray,
        sums_copies: bool,
    ) -> Delivery:
        """Every rank of an item's taker gets it from a rank of its giver: itself if it can, or else each in turn."""
        choices = givers.reshape(len(givers), givers.shape[1] if sums_copies else 1, -1)  # [replica, copy, rank]
        copies = np.arange(choices.shape[1])
        items, giver_of = np.arange(len(giver_of))[:, None, None], giver_of[:, None, None]
        targets = takers.reshape(len(takers), -1)[taker_of][:, :, None]
        sources = choices[giver_of, copies, (items + np.arange(targets.shape[1])[:, None]) % choices.shape[2]]
        slots = _replica_by_rank(choices.reshape(-1, choices.shape[2]), self.group.size())
        sources = np.where(slots[targets] == giver_of * len(copies) + copies, targets, sources)
        parcels = Parcels(*(each.ravel() for each in np.broadcast_arrays(items, sources, targets)))
        return Delivery(parcels, held, wanted, self.group)
