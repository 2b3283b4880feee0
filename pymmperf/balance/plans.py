"""Which replica of an encoder takes each item. Sizes go in and a plan comes out, with no tensor and no collective.

A replica is the ranks that hold the same items: one rank, or with tensor, context or pipeline parallelism, several.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch.distributed as dist

from pymmperf.balance.costs import FloatArray, as_integer_costs
from pymmperf.distributed.exchange import Direction, ExchangePlan
from pymmperf.distributed.transfers import Transfers
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.rank_table import plan_balance
from pymmperf.ops.rank_table.balance import turns_of


@dataclass(frozen=True)
class Items:
    """The items of all replicas, sorted by owner. With `split_slices`, each is one slice."""

    owners: IntArray
    sizes: IntArray
    costs: FloatArray
    input_rows: IntArray
    """[inputs, items]"""
    output_rows: IntArray
    """[output fields, items]"""
    wholes: IntArray
    """Equal for the slices of one video."""
    widths: IntArray
    """[replicas, inputs]: along `pad_dim`."""


class Assignment(NamedTuple):
    """Each item's replica of the encoder, without balancing and with it."""

    before: IntArray
    after: IntArray


class Placement:
    """`owner_ranks` and `encoder_ranks` arrange all ranks of a group as [pp, dp, cp, tp].

    Items belong to the owners' first stage. Inputs go to every stage of the encoder, and features come from its last.
    `gradient_scale` also multiplies the gradients of the features.
    """

    def __init__(self, owner_ranks: IntArray, encoder_ranks: IntArray, gradient_scale: float = 1.0) -> None:
        self.owners, self.stages, self._scale = owner_ranks[0], encoder_ranks, gradient_scale
        self._encoders, ranks = encoder_ranks.swapaxes(0, 1), encoder_ranks.size
        self.encoder_count, self.is_pipelined = len(self._encoders), len(encoder_ranks) > 1
        self.is_last_stage = np.isin(np.arange(ranks), encoder_ranks[-1])
        self.is_data_parallel = len(self.owners) == ranks and np.array_equal(owner_ranks, encoder_ranks)
        self.encoder_of = _replica_by_rank(self._encoders, ranks)
        self.owner_of = _replica_by_rank(self.owners, ranks)
        """Each rank's replica among the owners, or -1 on a later stage."""
        nearby = [np.unique(self.encoder_of[replica]) for replica in self.owners]
        self._nearby, self._nearby_counts = np.concatenate(nearby), np.array([len(found) for found in nearby])

    @classmethod
    def data_parallel(cls, world_size: int) -> "Placement":
        ranks = np.arange(world_size).reshape(1, -1, 1, 1)
        return cls(ranks, ranks)

    def unbalanced(self, owners: IntArray) -> IntArray:
        """Assign each owner's items in turn to the encoder replicas on its own ranks."""
        return self._nearby[starts_of(self._nearby_counts)[owners] + turns_of(owners) % self._nearby_counts[owners]]

    def exchange_plan(self, owners: IntArray, encoders: IntArray, group: dist.ProcessGroup) -> ExchangePlan:
        """Return the plan that dispatches inputs from the `owners` to the `encoders`, and combines the features."""
        if self.is_data_parallel and self._scale == 1 and (np.diff(self.owner_of) == 1).all():
            return ExchangePlan(owners, encoders, group)
        rank, first, last = group.rank(), self.stages[0], self.stages[-1]
        own, encoded = np.flatnonzero(owners == self.owner_of[rank]), np.flatnonzero(encoders == self.encoder_of[rank])
        finished = encoded if self.is_last_stage[rank] else encoded[:0]
        dispatch = Direction(
            Transfers(*self._routes(self.owners, owners, self._encoders, encoders, False), own, encoded, group),
            Transfers(*self._routes(first, encoders, self.owners, owners, True), encoded, own, group),
            _gradient_scale(self.owners, first),
        )
        combine = Direction(
            Transfers(*self._routes(last, encoders, self.owners, owners, False), finished, own, group),
            Transfers(*self._routes(self.owners, owners, last, encoders, True), own, finished, group),
            _gradient_scale(last, self.owners) * self._scale,
        )
        return ExchangePlan.from_directions(len(owners), dispatch, combine)

    def _routes(
        self, senders: IntArray, sender_of: IntArray, receivers: IntArray, receiver_of: IntArray, sums_copies: bool
    ) -> tuple[IntArray, IntArray, IntArray]:
        """Every rank of an item's receiver gets it from a rank of its sender: itself if it can, or each in turn."""
        choices = senders.reshape(len(senders), senders.shape[1] if sums_copies else 1, -1)  # [replica, copy, rank]
        copies = np.arange(choices.shape[1])
        items, sender_of = np.arange(len(sender_of))[:, None, None], sender_of[:, None, None]
        targets = receivers.reshape(len(receivers), -1)[receiver_of][:, :, None]
        sources = choices[sender_of, copies, (items + np.arange(targets.shape[1])[:, None]) % choices.shape[2]]
        slots = _replica_by_rank(choices.reshape(-1, choices.shape[2]), self.stages.size)
        sources = np.where(slots[targets] == sender_of * len(copies) + copies, targets, sources)
        items, sources, targets = np.broadcast_arrays(items, sources, targets)
        return items.ravel(), sources.ravel(), targets.ravel()


Planner: TypeAlias = Callable[[Placement, Items], Assignment]


def assign_by_cost(placement: Placement, items: Items, tolerance: float = 0.01) -> Assignment:
    """Even out the costs, unless the busiest replica would gain less than `tolerance`."""
    before, costs = placement.unbalanced(items.owners), as_integer_costs(items.costs)
    plan = plan_balance(costs, before, placement.encoder_count, sizes=items.input_rows[0], tolerance=tolerance)
    gains_enough = int(plan.loads_after.max()) * (1 + tolerance) < int(plan.loads_before.max())
    return Assignment(before, plan.destinations.numpy() if gains_enough else before)


def _replica_by_rank(ranks: IntArray, group_size: int) -> IntArray:
    """Invert ranks [replicas, ...], with -1 for the ranks that are in none."""
    replicas = np.full(group_size, -1)
    replicas[ranks.reshape(len(ranks), -1)] = np.arange(len(ranks))[:, None]
    return replicas


def _gradient_scale(producers: IntArray, consumers: IntArray) -> float:
    """Each side averages its parameters' gradients over its own dp·cp ranks.

    A consumer's tensor-parallel ranks have the same gradient, and the mean over its context-parallel ranks is
    that of its loss. So one copy is summed for each of the latter.
    """
    return len(producers) / (len(consumers) * consumers.shape[1])
