"""Arithmetic on the lengths of runs that lie end to end."""

import numpy as np

from pymmperf.ops.checks import IntArray


def starts_of(lengths: IntArray) -> IntArray:
    return np.cumsum(lengths) - lengths


def near_equal_sizes(length: int, parts: int) -> IntArray:
    """The first `length % parts` are one longer."""
    return length // parts + (np.arange(parts) < length % parts)


def positions_of(items: IntArray, among: IntArray) -> IntArray:
    """Return the index in `among` of each of the `items`, which must all be there."""
    order = np.argsort(among, kind="stable")
    return order[np.searchsorted(among, items, sorter=order)]
