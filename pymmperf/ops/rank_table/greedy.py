"""The rank tables of MindSpeed-MM's balancers, with the same results and stable tie-breaks.

The two greedy algorithms take an integer table whose rows are [source rank, index there, length, ...]. Longest
first, each row joins the bucket with the least sum of squared lengths. They return one flat int64 CPU table, in
the order of the destination ranks, and the number of rows for each rank.
"""

import numpy as np
import torch
from torch import Tensor

from pymmperf.backend.flag import native_module, requested_backend
from pymmperf.ops.checks import IntArray, Integers, as_int, as_int_array, as_world_size
from pymmperf.ops.rank_table import fallback_greedy

_LENGTH_COLUMN = 2
_MAX_DIST_SORT_RANKS = 1 << 14  # Its result has ranks² entries.


def _as_table(table: Tensor | IntArray) -> IntArray:
    rows = as_int_array("table", table, dims=2)
    if rows.shape[1] <= _LENGTH_COLUMN:
        raise ValueError(f"table needs the columns [source rank, index, length], got shape {list(rows.shape)}")
    return rows


def _deal_rows(rows: IntArray, bucket_count: int, places: int) -> tuple[Tensor, Tensor]:
    planner = native_module(requested_backend()) or fallback_greedy
    order, counts = planner.assign_by_squares(np.ascontiguousarray(rows[:, _LENGTH_COLUMN]), bucket_count, places)
    return torch.from_numpy(rows.take(order, axis=0)), torch.from_numpy(counts)


def greedy_micro_batch_table(table: Tensor | IntArray, num_replicas: int) -> tuple[Tensor, Tensor]:
    """`post_mbs_balancing_greedy_without_pad`: one unlimited bucket for each rank."""
    rows = _as_table(table)
    return _deal_rows(rows, as_world_size("num_replicas", num_replicas), len(rows))


def greedy_global_table(
    table: Tensor | IntArray,
    num_replicas: int,
    *,
    image_encoder_dp: int | None = None,
    max_batch_capacity: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`post_global_balancing_greedy_without_pad`: equal buckets, laid end to end and split evenly among the ranks.

    A bucket holds max_batch_capacity * num_replicas // image_encoder_dp rows. The defaults give each rank one.
    """
    rows = _as_table(table)
    num_replicas = as_world_size("num_replicas", num_replicas)
    encoders = num_replicas if image_encoder_dp is None else as_world_size("image_encoder_dp", image_encoder_dp)
    rows_per_rank, left_over = divmod(len(rows), num_replicas)
    if left_over:
        raise ValueError(f"the {len(rows)} rows of table cannot be shared evenly by num_replicas={num_replicas}")
    capacity = rows_per_rank if max_batch_capacity is None else as_int("max_batch_capacity", max_batch_capacity, 1)
    counts = torch.full((num_replicas,), rows_per_rank, dtype=torch.int64, device="cpu")
    if len(rows) == 0:
        return torch.from_numpy(rows.copy()), counts
    places = capacity * num_replicas // encoders
    if places == 0 or len(rows) % places:
        raise ValueError(
            f"max_batch_capacity={capacity}, num_replicas={num_replicas} and image_encoder_dp={encoders} make "
            f"buckets of {places} rows, which do not divide the {len(rows)} rows of table"
        )
    return _deal_rows(rows, len(rows) // places, places)[0], counts


def dist_sort(counts: Integers) -> tuple[IntArray, list[int]]:
    """Even out row counts with the fewest moves: (rows to send as [source][destination], rows afterwards)."""
    array = as_int_array("counts", counts)
    if len(array) > _MAX_DIST_SORT_RANKS:
        raise ValueError(f"counts must have at most {_MAX_DIST_SORT_RANKS} entries, got {len(array)}")
    senders, receivers, rows, targets = (native_module(requested_backend()) or fallback_greedy).dist_sort(array)
    transfers = np.zeros((len(array), len(array)), dtype=np.int64)
    transfers[senders, receivers] = rows
    return transfers, targets.tolist()
