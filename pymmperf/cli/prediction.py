"""What balancing would gain: steps drawn from a list of lengths, planned as in training."""

from dataclasses import dataclass

import numpy as np

from pymmperf.balance.costs import CostModel, as_integer_costs, costs_of
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table import plan_balance


@dataclass(frozen=True)
class Prediction:
    """`before`, `after` and `best` are the busiest rank's load over the mean load, each summed over the steps."""

    ranks: int
    steps: int
    before: float
    after: float
    best: float
    moved_share: float

    @property
    def speed_up(self) -> float:
        return self.before / self.after


def default_steps(items_per_step: int) -> int:
    """About two million items in all. Large steps vary little, so few of them are enough."""
    return min(500, max(2, (1 << 21) // items_per_step))


def predict(lengths: IntArray, cost: CostModel, *, ranks: int, per_rank: int, steps: int, seed: int) -> Prediction:
    """Items are drawn with replacement, so the list may be smaller than a step."""
    random = np.random.default_rng(seed)
    owners = np.repeat(np.arange(ranks), per_rank)
    loads, moved_rows, rows = np.zeros(4), 0.0, 0
    for _ in range(steps):
        sizes = random.choice(lengths, len(owners))
        if (step_rows := int(sizes.sum())) == 0:
            continue
        costs = costs_of(cost, sizes)
        integer_costs = as_integer_costs(costs)
        plan = plan_balance(integer_costs, owners, ranks, sizes=sizes)
        total = int(integer_costs.sum())
        step_loads = total / ranks, int(plan.loads_before.max()), int(plan.loads_after.max()), plan.lower_bound
        # Each step's integers have a scale of their own, which must go before steps are added.
        loads += np.array(step_loads) * (costs.sum() / total)
        moved_rows, rows = moved_rows + plan.moved_share * step_rows, rows + step_rows
    if rows == 0:
        raise ValueError("every length that was drawn is 0, so there is no work to balance")
    before, after, best = (loads[1:] / loads[0]).tolist()
    return Prediction(ranks, steps, before, after, best, moved_rows / rows)
