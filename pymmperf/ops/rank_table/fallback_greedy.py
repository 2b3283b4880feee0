"""Largest-first assignment and `dist_sort` in plain Python. csrc/core/greedy.cpp gives the same results."""

import heapq

import numpy as np

from pymmperf.ops.checks import INT64_MAX, IntArray, checked_total


def descending_order(values: list[int]) -> list[int]:
    """Indices, largest value first; the lower index wins a tie."""
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)


def assign_greedily(
    weights: list[int], order: list[int], loads: list[int], places: list[int], buckets: list[int]
) -> None:
    """Set `buckets[item]`, for each item of `order`, to the lightest bucket with a free place (lowest on a tie)."""
    free = list(places)
    open_buckets = sorted((load, bucket) for bucket, load in enumerate(loads) if free[bucket] > 0)
    for item in order:
        load, bucket = open_buckets[0]
        buckets[item] = bucket
        free[bucket] -= 1
        if free[bucket]:
            heapq.heapreplace(open_buckets, (load + weights[item], bucket))
        else:
            heapq.heappop(open_buckets)


def assign_by_squares(lengths: IntArray, bucket_count: int, places: int) -> tuple[IntArray, IntArray]:
    """The items bucket by bucket, each bucket in the order of assignment, and the count of each bucket."""
    checked_total("lengths", lengths)
    squares = [length * length for length in lengths.tolist()]
    if sum(squares) > INT64_MAX:
        raise ValueError("the sum of squared lengths overflows int64")
    order = np.argsort(-lengths, kind="stable")
    buckets = [0] * len(squares)
    assign_greedily(squares, order.tolist(), [0] * bucket_count, [places] * bucket_count, buckets)
    assigned = np.array(buckets, dtype=np.int64)[order]
    return order[np.argsort(assigned, kind="stable")], np.bincount(assigned, minlength=bucket_count)


def dist_sort(counts: IntArray) -> tuple[IntArray, ...]:
    """The sender, receiver and rows of each transfer, and each rank's rows afterwards."""
    ranks = len(counts)
    if ranks == 0:
        raise ValueError("counts must have an entry for each rank, got none")
    share, spare = divmod(checked_total("counts", counts), ranks)
    targets = np.full(ranks, share, dtype=np.int64)
    # Spare rows stay on ranks that have them, and then go to the emptiest.
    targets[np.argsort(np.where(counts > share, -1, counts), kind="stable")[:spare]] += 1

    transfers = []
    surplus = (counts - targets).tolist()
    receiver = ranks - 1
    for sender in reversed(range(ranks)):
        while surplus[sender] > 0:
            while surplus[receiver] >= 0:
                receiver -= 1
            rows = min(surplus[sender], -surplus[receiver])
            transfers.append((sender, receiver, rows))
            surplus[sender] -= rows
            surplus[receiver] += rows
    return *np.array(transfers, dtype=np.int64).reshape(-1, 3).T, targets
