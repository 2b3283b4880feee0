"""Which rank trains on each sample, and at which micro-step.

Ranks wait for each other at every micro-step, so the time of a step is the sum of its micro-steps' busiest loads.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymmperf.balance.costs import FloatArray, as_integer_costs
from pymmperf.ops.checks import MAX_RANKS, IntArray
from pymmperf.ops.rank_table import plan_balance
from pymmperf.ops.rank_table.balance import sum_by_rank, turns_of


class Schedule(NamedTuple):
    micro_steps: IntArray
    ranks: IntArray
    """Both by sample."""

    def loads(self, costs: FloatArray, world_size: int) -> FloatArray:
        """[micro-steps, ranks]"""
        slots = (int(self.micro_steps.max()) + 1) * world_size
        loads = np.bincount(self.micro_steps * world_size + self.ranks, costs, slots)
        return loads.astype(np.float64).reshape(-1, world_size)

    def max_tokens(self, lengths: IntArray) -> int:
        """Return the tokens of the largest micro-batch, with its padding."""
        _, slots = np.unique(self.micro_steps * MAX_RANKS + self.ranks, return_inverse=True)
        longest = np.zeros(slots.max() + 1, dtype=np.int64)
        np.maximum.at(longest, slots, lengths)
        return int((longest * np.bincount(slots)).max())


def plan_whole_batches(
    given: Schedule, costs: FloatArray, sizes: IntArray, world_size: int, tolerance: float, min_steps: int = 1
) -> Schedule:
    """Like `plan_schedule`, but the `given` micro-batches stay together."""
    slots, batch_of = np.unique(given.ranks * MAX_RANKS + given.micro_steps, return_inverse=True)
    sums = np.bincount(batch_of, costs).astype(np.float64), sum_by_rank(sizes, batch_of, len(slots))
    planned = plan_schedule(*sums, slots // MAX_RANKS, world_size, 1, tolerance, min_steps)
    return Schedule(planned.micro_steps[batch_of], planned.ranks[batch_of])


def as_given(owners: IntArray, micro_batch_size: int) -> Schedule:
    """Every rank takes its own samples in order. `owners` is sorted and not empty."""
    return Schedule(turns_of(owners) // micro_batch_size, owners)


def plan_schedule(
    costs: FloatArray,
    sizes: IntArray,
    owners: IntArray,
    world_size: int,
    micro_batch_size: int,
    tolerance: float,
    min_steps: int = 1,
    packs: bool = False,
) -> Schedule:
    """The fewest micro-steps that hold the samples. A micro-batch is empty only if there are too few samples.

    If it `packs`, only the number of micro-steps follows from `micro_batch_size`, and a row takes any number.
    """
    steps = max(min_steps, -(-len(costs) // (world_size * micro_batch_size)))
    exact = as_integer_costs(costs)
    best, best_time = None, 0
    candidates = list(_candidates(exact, sizes, owners, world_size, steps, micro_batch_size, tolerance))
    if packs and steps * world_size <= MAX_RANKS:
        start = candidates[0].micro_steps * world_size + candidates[0].ranks
        slots = plan_balance(exact, start, steps * world_size, sizes=sizes, tolerance=tolerance).destinations.numpy()
        if len(np.unique(slots)) >= len(np.unique(start)):
            candidates.append(_heaviest_first(exact, Schedule(*np.divmod(slots, world_size)), world_size, steps))
    for schedule in candidates:
        loads = sum_by_rank(exact, schedule.micro_steps * world_size + schedule.ranks, steps * world_size)
        time = int(loads.reshape(steps, world_size).max(axis=1).sum())
        if best is None or time * (1 + tolerance) < best_time:
            best, best_time = schedule, time
    assert best is not None
    return best


def _candidates(
    costs: IntArray, sizes: IntArray, owners: IntArray, ranks: int, steps: int, batch_size: int, tolerance: float
) -> Iterator[Schedule]:
    """From those that move the least to those that move the most."""
    held = np.bincount(owners, minlength=ranks)
    given = as_given(owners, batch_size)
    if (-(-held // batch_size) == steps).all():
        yield given
        yield _heaviest_first(costs, given, ranks, steps)

    # Places [steps, ranks], as even as can be. Spare samples go to the ranks that hold the most.
    by_holding = np.argsort(np.argsort(-held, kind="stable"))
    each, spare = divmod(len(costs), steps * ranks)
    places = each + (np.arange(steps)[:, None] * ranks + by_holding < spare)
    if not places[-1].any():  # More micro-steps were asked for than the samples need.
        places = (np.arange(steps)[:, None] + by_holding * steps < spare).astype(np.int64)
    # All micro-batches alike. That is out of reach if one sample outweighs their mean.
    if batch_size > 1 and steps * ranks <= MAX_RANKS and costs.max() <= costs.sum() // (steps * ranks):
        start = np.minimum(given.micro_steps, steps - 1) * ranks + owners
        plan = plan_balance(
            costs, start, steps * ranks, sizes=sizes, tolerance=tolerance, items_per_rank=places.ravel()
        )
        yield _heaviest_first(costs, Schedule(*np.divmod(plan.destinations.numpy(), ranks)), ranks, steps)

    # Samples of like cost share a micro-step. With one sample a rank, nothing is better.
    micro_steps, destinations = np.empty_like(owners), np.empty_like(owners)
    order = np.lexsort((turns_of(owners), -costs))
    for step, chosen in enumerate(np.split(order, np.cumsum(places.sum(axis=1))[:-1])):
        plan = plan_balance(
            costs[chosen], owners[chosen], ranks, sizes=sizes[chosen], tolerance=tolerance, items_per_rank=places[step]
        )
        micro_steps[chosen], destinations[chosen] = step, plan.destinations.numpy()
    yield Schedule(micro_steps, destinations)


def _heaviest_first(costs: IntArray, schedule: Schedule, ranks: int, steps: int) -> Schedule:
    """Every rank reorders its own micro-batches, so that the heavy ones coincide."""
    loads = sum_by_rank(costs, schedule.micro_steps * ranks + schedule.ranks, steps * ranks).reshape(steps, ranks)
    new_steps = np.argsort(np.argsort(-loads, axis=0, kind="stable"), axis=0)
    return Schedule(new_steps[schedule.micro_steps, schedule.ranks], schedule.ranks)
