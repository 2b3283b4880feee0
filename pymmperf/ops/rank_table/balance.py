"""`plan_balance`: even out the ranks' loads while moving little."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from pymmperf.backend.flag import native_module, requested_backend
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_float,
    as_int,
    as_int_array,
    as_world_size,
    check_ranks,
    checked_total,
)
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.rank_table import fallback_balance


@dataclass(frozen=True, eq=False)
class Plan:
    """Where each item goes, and what that does to the loads. The tensors are int64, on the CPU.

    Example:
        >>> plan = pymmperf.plan_balance([3, 3], [0, 0], 2)
        >>> plan.loads_before.tolist(), plan.loads_after.tolist(), plan.moved_share
        ([6, 0], [3, 3], 0.5)
    """

    destinations: Tensor
    """[items]: the rank that works on each item."""
    loads_before: Tensor
    """[world_size]: summed costs by owner."""
    loads_after: Tensor
    """[world_size]: summed costs by destination."""
    lower_bound: float
    """max(mean load, largest cost): no plan has a lighter busiest rank."""
    moved_share: float
    """The share of the summed sizes that changes rank."""


def sum_by_rank(values: IntArray, ranks: IntArray, world_size: int) -> IntArray:
    sums = np.zeros(world_size, dtype=np.int64)
    np.add.at(sums, ranks, values)  # bincount would round: it sums in float64.
    return sums


def turns_of(sorted_ranks: IntArray) -> IntArray:
    """Each item's index among those of its rank."""
    counts = np.bincount(sorted_ranks)
    return np.arange(len(sorted_ranks)) - starts_of(counts)[sorted_ranks]


def as_tolerance(value: float) -> float:
    if (tolerance := as_float("tolerance", value)) < 0:
        raise ValueError(f"tolerance must not be negative, got {tolerance}")
    return tolerance


def plan_balance(
    costs: Integers,
    owners: Integers,
    world_size: int,
    *,
    sizes: Integers | None = None,
    tolerance: float = 0.01,
    items_per_rank: int | Integers | None = None,
) -> Plan:
    """Choose a rank for each item, given its cost and the rank that holds it now.

    A deterministic heuristic with bounded work. It aims to bring the busiest rank within `tolerance` of
    max(mean load, largest cost) while moving little of `sizes` (default: the costs). It is never worse than the
    input, and moves nothing if the input is within tolerance or cannot be improved.

    It makes no collective. Ranks that pass the same arguments get the same plan, on either back end.

    Args:
        costs: [items], integers that are not negative.
        owners: [items], each in [0, world_size).
        sizes: [items], what it costs to move each item.
        items_per_rank: one number, or [world_size]. It fixes how many items each rank ends with. If the input does
            not meet it, items move to meet it even where that raises the busiest load.

    Returns:
        A `Plan`, with each item's destination and the loads before and after.

    Raises:
        ValueError: if the lengths differ, a cost or size is negative, an owner is outside the world, or
            `items_per_rank` does not add up to the number of items.

    Example:
        >>> pymmperf.plan_balance(costs=[4, 3, 1], owners=[0, 0, 1], world_size=2).loads_after
        tensor([4, 4])
    """
    world_size = as_world_size("world_size", world_size)
    tolerance = as_tolerance(tolerance)
    cost_array, owner_array = as_int_array("costs", costs), as_int_array("owners", owners)
    size_array = cost_array if sizes is None else as_int_array("sizes", sizes)
    for name, array in (("owners", owner_array), ("sizes", size_array)):
        if len(array) != len(cost_array):
            raise ValueError(f"costs has {len(cost_array)} entries, but {name} has {len(array)}")
    total_cost, total_size = checked_total("costs", cost_array), checked_total("sizes", size_array)
    check_ranks("owners", owner_array, world_size)
    counts = None if items_per_rank is None else _as_counts(items_per_rank, world_size, len(cost_array))

    bound = max(Fraction(total_cost, world_size), Fraction(int(cost_array.max(initial=0))))
    best_peak = -(-bound // 1)
    # Through its text, so that 0.03 means 3/100 and not the binary number just below that.
    limit = min(total_cost, max(best_peak, int(bound * (1 + Fraction(repr(tolerance))))))
    planner = native_module(requested_backend()) or fallback_balance
    destinations = planner.plan_balance(
        cost_array, size_array, owner_array, world_size, limit, limit - best_peak, counts
    )
    return Plan(
        destinations=torch.from_numpy(destinations),
        loads_before=torch.from_numpy(sum_by_rank(cost_array, owner_array, world_size)),
        loads_after=torch.from_numpy(sum_by_rank(cost_array, destinations, world_size)),
        lower_bound=float(bound),
        moved_share=int(size_array @ (destinations != owner_array)) / max(total_size, 1),
    )


def _as_counts(items_per_rank: int | Integers, world_size: int, items: int) -> IntArray:
    # np.ndim would write a sequence out, before any check.
    if isinstance(items_per_rank, Sequence) or np.ndim(items_per_rank) > 0:
        counts = as_int_array("items_per_rank", items_per_rank)
    else:
        counts = np.full(world_size, as_int("items_per_rank", items_per_rank, minimum=0), dtype=np.int64)
    if len(counts) != world_size:
        raise ValueError(f"items_per_rank has {len(counts)} entries, but world_size is {world_size}")
    if (places := checked_total("items_per_rank", counts)) != items:
        raise ValueError(f"items_per_rank makes {places} places on {world_size} ranks, but there are {items} items")
    return counts
