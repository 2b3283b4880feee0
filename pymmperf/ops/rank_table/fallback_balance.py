"""The balance planner in plain Python. csrc/core/rank_table.cpp takes the same steps in the same order.

Starting from the owners, each step relieves the busiest rank. It moves one item to the lightest rank, or, if
none fits there, swaps one with the lightest rank that has a useful one. Of the candidates it takes the one that
removes the most load above the limit per unit of size sent, and the first found on a tie. Every step lowers
the total load above the limit, and none raises the peak.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.fallback_greedy import assign_greedily, descending_order

_MOVE_WINDOW = 8  # Items tried on each side of the ideal cost.
_SWAP_CANDIDATES = 32  # Items of the busiest rank tried for a swap.
_SWAP_PARTNERS = 64  # Ranks tried for a swap.
# Work is counted, not timed, so that every rank stops at the same step.
_WORK_PER_ITEM, _BASE_WORK, _ITEMS_PER_WORK_UNIT = 64, 100_000, 256


def loads_of(costs: list[int], places: list[int], ranks: int) -> list[int]:
    loads = [0] * ranks
    for cost, rank in zip(costs, places, strict=True):
        loads[rank] += cost
    return loads


class _Search:
    def __init__(
        self, costs: list[int], sizes: list[int], start: list[int], ranks: int, limit: int, may_move: bool
    ) -> None:
        self.costs, self.sizes, self.limit, self.may_move = costs, sizes, limit, may_move
        self.places = list(start)
        self.work_left = 0
        self.loads = loads_of(costs, start, ranks)
        self.by_load: list[tuple[int, int]] = []  # (load, rank), ascending
        self.held: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]  # (cost, item), ascending
        for item in sorted(range(len(costs)), key=costs.__getitem__):
            self.held[start[item]].append((costs[item], item))
        self.best: tuple[int, int, int] | None = None  # (partner, item given, item taken or -1)
        self.best_score = 0.0

    def run(self, group: Sequence[int], skips_stuck: bool = False) -> tuple[list[int], int]:
        """Search among the ranks of `group`. Returns each item's rank, and the group's busiest load."""
        self.by_load = sorted((self.loads[rank], rank) for rank in group)
        self.work_left = _BASE_WORK + _WORK_PER_ITEM * sum(len(self.held[rank]) for rank in group)
        while self.work_left > 0 and self.by_load and self.by_load[-1][0] > self.limit:
            busiest = self.by_load[-1][1]
            self.best, self.best_score = None, 0.0
            if not self.may_move or not self._find_move(busiest):
                self._find_swap(busiest)
            if self.best is not None:
                self._apply(busiest, *self.best)
            elif skips_stuck:
                self.by_load.pop()
            else:
                break
        return self.places, max(self.loads[rank] for rank in group)

    def _consider(self, excess: int, room: int, shifted: int, size: int, step: tuple[int, int, int]) -> None:
        gain = min(shifted, excess) - max(0, shifted - room)
        score = float(gain) / float(size or 1)  # Each rounded first, as C++ does.
        if score > self.best_score:
            self.best, self.best_score = step, score

    def _find_move(self, busiest: int) -> bool:
        """Whether the best move leaves its receiver within the limit."""
        load, partner = self.by_load[0]
        excess, room = self.loads[busiest] - self.limit, self.limit - load
        items = self.held[busiest]
        middle = bisect_left(items, (min(excess, room), -1))
        for cost, give in reversed(items[max(0, middle - _MOVE_WINDOW) : middle + _MOVE_WINDOW]):
            self._consider(excess, room, cost, self.sizes[give], (partner, give, -1))
        self.work_left -= _MOVE_WINDOW
        return self.best is not None and self.costs[self.best[1]] <= room

    def _find_swap(self, busiest: int) -> None:
        items = self.held[busiest]
        stride = -(-len(items) // _SWAP_CANDIDATES)
        candidates = items[::-stride]
        excess = self.loads[busiest] - self.limit
        for load, partner in self.by_load[:_SWAP_PARTNERS]:
            room = self.limit - load
            if room <= 0:
                return
            others = self.held[partner]
            for cost, give in candidates:
                middle = bisect_left(others, (cost - min(excess, room), -1))
                for other_cost, take in others[max(0, middle - 1) : middle + 1]:
                    size = self.sizes[give] + self.sizes[take]
                    self._consider(excess, room, cost - other_cost, size, (partner, give, take))
            self.work_left -= len(candidates)
            if self.best is not None:
                return

    def _apply(self, busiest: int, partner: int, give: int, take: int) -> None:
        self.by_load.pop()
        del self.by_load[bisect_left(self.by_load, (self.loads[partner], partner))]
        self._relocate(give, partner)
        if take >= 0:
            self._relocate(take, busiest)
        insort(self.by_load, (self.loads[busiest], busiest))
        insort(self.by_load, (self.loads[partner], partner))
        self.work_left -= (len(self.held[busiest]) + len(self.held[partner])) // _ITEMS_PER_WORK_UNIT

    def _relocate(self, item: int, rank: int) -> None:
        cost, old_rank = self.costs[item], self.places[item]
        del self.held[old_rank][bisect_left(self.held[old_rank], (cost, item))]
        insort(self.held[rank], (cost, item))
        self.loads[old_rank] -= cost
        self.loads[rank] += cost
        self.places[item] = rank


def _meet_counts(costs: list[int], sizes: list[int], owners: list[int], counts: list[int]) -> list[int]:
    """Each rank keeps its largest items, up to its count; the rest are assigned to the free places."""
    free, loads, released = list(counts), [0] * len(counts), set()
    for item in descending_order(sizes):
        if free[owners[item]] == 0:
            released.add(item)
        else:
            free[owners[item]] -= 1
            loads[owners[item]] += costs[item]
    places = list(owners)
    assign_greedily(costs, [item for item in descending_order(costs) if item in released], loads, free, places)
    return places


def _return_needless_moves(costs: list[int], owners: list[int], ranks: int, ceiling: int, places: list[int]) -> None:
    loads = loads_of(costs, places, ranks)
    for item, (cost, owner) in enumerate(zip(costs, owners, strict=True)):
        if places[item] != owner and loads[owner] + cost <= ceiling:
            loads[places[item]] -= cost
            loads[owner] += cost
            places[item] = owner


def relieve(
    costs: list[int], sizes: list[int], owners: list[int], ranks: int, limit: int, groups: list[list[int]]
) -> list[int]:
    """Each item's rank after a search in each group of ranks in turn, which goes on past ranks that it cannot help."""
    search = _Search(costs, sizes, owners, ranks, limit, True)
    for group in groups:
        search.run(group, skips_stuck=True)
    _return_needless_moves(costs, owners, ranks, limit, search.places)
    return search.places


def assign(
    costs: list[int], sizes: list[int], owners: list[int], ranks: int, limit: int, slack: int, counts: list[int] | None
) -> list[int]:
    start = owners if counts is None else _meet_counts(costs, sizes, owners, counts)
    start_peak = max(loads_of(costs, start, ranks))
    if start_peak <= limit:
        return start

    places, peak = _Search(costs, sizes, start, ranks, limit, counts is None).run(range(ranks))
    if peak > limit:
        # Stuck. A plan from scratch moves nearly everything, so it has to be clearly better.
        assigned = [0] * len(costs)
        assign_greedily(costs, descending_order(costs), [0] * ranks, counts or [len(costs)] * ranks, assigned)
        fresh, fresh_peak = _Search(costs, sizes, assigned, ranks, limit, counts is None).run(range(ranks))
        if fresh_peak < peak - slack:
            places, peak = fresh, fresh_peak
    if peak >= start_peak:
        return start
    if counts is None:
        _return_needless_moves(costs, owners, ranks, max(peak, limit), places)
    return places


def plan_balance(
    costs: IntArray, sizes: IntArray, owners: IntArray, ranks: int, limit: int, slack: int, counts: IntArray | None
) -> IntArray:
    fixed = None if counts is None else counts.tolist()
    return np.array(assign(costs.tolist(), sizes.tolist(), owners.tolist(), ranks, limit, slack, fixed), dtype=np.int64)
