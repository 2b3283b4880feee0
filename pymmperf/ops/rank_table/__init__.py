"""Rank tables: which rank each item goes to. They are made on the host, and equal on both back ends."""

from pymmperf.ops.rank_table.balance import Plan, plan_balance
from pymmperf.ops.rank_table.greedy import dist_sort, greedy_global_table, greedy_micro_batch_table
from pymmperf.ops.rank_table.tokens import TokenPlan, plan_tokens

__all__ = [
    "Plan",
    "TokenPlan",
    "dist_sort",
    "greedy_global_table",
    "greedy_micro_batch_table",
    "plan_balance",
    "plan_tokens",
]
