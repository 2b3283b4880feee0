"""The algorithms that turn a table of [source rank, index there, length, ...] into each rank's rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.costs import PATCHES_AT_EQUAL_COST, Cost, CostModel, as_integer_costs, costs_of
from pymmperf.balance.samples.schedule import plan_schedule
from pymmperf.ops.checks import INT64_MAX, IntArray, as_int, as_int_array
from pymmperf.ops.rank_table import greedy_global_table, greedy_micro_batch_table, plan_balance
from pymmperf.ops.rank_table.balance import turns_of

_DEFAULT_COST = CostModel(quadratic=1 / PATCHES_AT_EQUAL_COST)


def post_global_balancing_greedy_without_pad(
    global_data_length: Tensor,
    num_replicas: int,
    image_encoder_dp: int | None = None,
    max_batch_capacity: int | None = INT64_MAX,
) -> tuple[Tensor, ...]:
    """Longest first, each row joins the least loaded bucket that has room. By default each rank has one bucket."""
    capacity = None if max_batch_capacity == INT64_MAX else max_batch_capacity
    rows, _ = greedy_global_table(
        global_data_length, num_replicas, image_encoder_dp=image_encoder_dp, max_batch_capacity=capacity
    )
    return rows.to(global_data_length.device).unflatten(0, (num_replicas, len(rows) // num_replicas)).unbind()


def post_mbs_balancing_greedy_without_pad(
    global_data_length: Tensor, num_replicas: int, **kwargs: Any
) -> list[list[Tensor]]:
    """The same rule, with one unlimited bucket for each rank."""
    rows, counts = greedy_micro_batch_table(global_data_length, num_replicas)
    return [list(bucket.unbind()) for bucket in rows.to(global_data_length.device).split(counts.tolist())]


def owner_aware_balancing(
    global_data_length: Tensor,
    num_replicas: int,
    image_encoder_dp: int | None = None,
    max_batch_capacity: int | None = None,
    *,
    cost: Cost = _DEFAULT_COST,
) -> tuple[Tensor, ...]:
    """This package's planner, for either balancer. It leaves rows with their owners where it can.

    With `max_batch_capacity`, every rank gets equally many rows, and each run of that many is a micro-batch that is
    balanced against the other ranks' at the same step.
    """
    table = as_int_array("global_data_length", global_data_length, dims=2)
    owners, lengths = table[:, 0], table[:, 2]
    costs, steps = costs_of(cost, lengths), np.zeros_like(owners)
    if max_batch_capacity in (None, INT64_MAX) or len(table) == 0:
        ranks = plan_balance(as_integer_costs(costs), owners, num_replicas, sizes=lengths).destinations.numpy()
    elif len(table) % (num_replicas * as_int("max_batch_capacity", max_batch_capacity, minimum=1)):
        raise ValueError(f"{len(table)} rows do not fill micro-batches of {max_batch_capacity} on {num_replicas} ranks")
    else:
        by_owner = np.argsort(owners, kind="stable")
        table, costs = table[by_owner], costs[by_owner]
        steps, ranks = plan_schedule(costs, table[:, 2], table[:, 0], num_replicas, max_batch_capacity or 1, 0.01)
    rows = torch.from_numpy(table[np.lexsort((steps, ranks))]).to(global_data_length.device)
    return rows.split(np.bincount(ranks, minlength=num_replicas).tolist())


SORTING_ALGO_FUNC: dict[str, Callable[..., Any]] = {
    algorithm.__name__: algorithm
    for algorithm in (
        post_global_balancing_greedy_without_pad,
        post_mbs_balancing_greedy_without_pad,
        owner_aware_balancing,
    )
}


def make_table(sorted_owners: IntArray, lengths: IntArray) -> Tensor:
    return torch.from_numpy(np.column_stack([sorted_owners, turns_of(sorted_owners), lengths]))


def run_algorithm(
    algorithm: Callable[..., Any], owners: IntArray, lengths: IntArray, ranks: int, **options: Any
) -> tuple[IntArray, IntArray]:
    """For items sorted by owner: each one's rank, and its place among that rank's. The algorithm may be the user's."""
    if algorithm is post_mbs_balancing_greedy_without_pad:  # Saves making a tensor of every row.
        rows, counts = greedy_micro_batch_table(make_table(owners, lengths), ranks)
        return read_buckets(algorithm, rows.split(counts.tolist()), owners, ranks)
    return read_buckets(algorithm, algorithm(make_table(owners, lengths), ranks, **options), owners, ranks)


def read_buckets(algorithm: Any, buckets: Any, owners: IntArray, ranks: int) -> tuple[IntArray, IntArray]:
    rows = [as_rows(bucket)[:, :2] for bucket in buckets]
    (sources, indices), counts = np.concatenate(rows).T, [len(bucket) for bucket in rows]
    items = np.searchsorted(owners, sources) + indices
    if len(counts) != ranks or not np.array_equal(np.sort(items), np.arange(len(owners))):
        name = getattr(algorithm, "__name__", algorithm)
        raise ValueError(f"{name} must assign each of {len(owners)} rows to one of {ranks} ranks, but gave {counts}")
    destinations, places = np.empty_like(items), np.empty_like(items)
    destinations[items] = np.repeat(np.arange(ranks), counts)
    places[items] = turns_of(destinations[items])
    return destinations, places


def as_rows(bucket: Any) -> IntArray:
    """From a table, or a list of its rows."""
    if len(bucket) == 0:
        return np.zeros((0, 3), dtype=np.int64)
    is_list = isinstance(bucket, (list, tuple)) and isinstance(bucket[0], Tensor)
    return as_int_array("the algorithm's rows", torch.stack(list(bucket)) if is_list else bucket, dims=2)
