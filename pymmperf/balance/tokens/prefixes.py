"""Documents with equal beginnings, as trees in which each token is computed once."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of


class Prefixes(NamedTuple):
    """One rank's documents, ordered so that each takes its beginning from the one before it.

    What a document adds to that beginning is its branch. A copy of the document before it has an empty one.
    """

    order: IntArray
    """[documents]: their indices in the batch."""
    lengths: IntArray
    shared: IntArray
    """The first tokens of each, which it does not compute. Where that is 0, a new tree begins."""

    @property
    def _starts(self) -> IntArray:
        """Where each document begins among the batch's real tokens."""
        return starts_of(self.lengths[np.argsort(self.order)])[self.order]

    def branches(self) -> tuple[IntArray, IntArray]:
        """Return the starts and lengths of the runs of real tokens that have to be computed."""
        return self._starts + self.shared, self.lengths - self.shared

    def expansion(self) -> tuple[IntArray, IntArray]:
        """Return the starts and lengths of the runs of computed tokens that make up the batch's real tokens."""
        paths = paths_of(self.lengths - self.shared, self.shared)
        starts, stops = np.array([run for index in np.argsort(self.order) for run in paths[index]]).T
        return starts, stops - starts

    def beginnings(self) -> IntArray:
        """For each computed token, the real token that begins its document."""
        return np.repeat(self._starts, self.lengths - self.shared)

    def computed_blocks(self, blocks: IntArray) -> IntArray:
        """From [blocks, 2] among the real tokens to those that lie in branches, among the computed tokens."""
        starts, lengths = self.branches()
        block, branch = np.nonzero((blocks[:, :1] >= starts) & (blocks[:, :1] < starts + lengths))
        moved = blocks[block] + (starts_of(lengths) - starts)[branch, None]
        return moved[np.argsort(moved[:, 0])]


def find_prefixes(
    keys: IntArray, lengths: IntArray, can_branch: np.ndarray, pays: Callable[[int, int], bool]
) -> Prefixes | None:
    """Return None if nothing is worth sharing.

    Args:
        keys: [tokens, k]. Two tokens with equal keys give equal results after equal beginnings.
        lengths: [documents], none of them 0.
        can_branch: [tokens], whether a branch may begin with the token.
        pays: whether so many shared tokens are worth it, for a document of that length.
    """
    starts = starts_of(lengths).tolist()
    documents = [keys[start : start + length] for start, length in zip(starts, lengths.tolist(), strict=True)]
    # In this order, no earlier document has more in common with one than its neighbour has.
    order = sorted(range(len(documents)), key=lambda index: documents[index].tobytes())
    shared = [0]
    for before, index in pairwise(order):
        count = min(len(documents[before]), len(documents[index]))
        differs = (documents[before][:count] != documents[index][:count]).any(1)
        count = int(differs.argmax()) if differs.any() else count
        while count and any(count < lengths[x] and not can_branch[starts[x] + count] for x in (before, index)):
            count -= 1
        shared.append(count if pays(count, len(documents[index])) else 0)
    return Prefixes(np.array(order), lengths[order], np.array(shared)) if any(shared) else None


def paths_of(branches: IntArray, shared: IntArray) -> list[list[tuple[int, int]]]:
    """For each document, the start and the stop of each run of computed tokens that it is made of."""
    paths: list[list[tuple[int, int]]] = []
    for start, length, count in zip(starts_of(branches).tolist(), branches.tolist(), shared.tolist(), strict=True):
        paths.append([*part_of(paths[-1] if count else [], 0, count), (start, start + length)])
    return paths


def part_of(path: list[tuple[int, int]], first: int, stop: int) -> list[tuple[int, int]]:
    """Return the runs that hold a document's tokens from `first` up to `stop`."""
    runs, depth = [], 0
    for begin, end in path:
        low, high = max(first - depth, 0), min(stop - depth, end - begin)
        if low < high:
            runs.append((begin + low, begin + high))
        depth += end - begin
    return runs


def length_of_equal_work(work: Callable[[IntArray], np.ndarray], target: np.ndarray, limit: IntArray) -> IntArray:
    """Invert the increasing function `work`: return the lengths, up to `limit`, whose work is nearest to `target`."""
    low, high = np.zeros_like(limit), limit
    while (is_open := high - low > 1).any():
        middle = (low + high) // 2
        is_short = work(middle) < target
        low, high = np.where(is_open & is_short, middle, low), np.where(is_open & ~is_short, middle, high)
    return np.where(target - work(low) < work(high) - target, low, high)
