"""The token planner in plain Python. csrc/core/token_plan.cpp takes the same steps in the same order.

It drafts up to four kinds of plan, and a later one replaces the best so far only if its estimated time is lower:

1. Nothing moves.
2. Whole documents move, by `plan_balance`'s search: first within each node, then among all ranks.
3. If the search is stuck, `plan_balance` itself, which may assign all documents afresh.
4. Documents are cut to bring every rank down to the limit. If the exchanges then take long, higher limits are tried.

The last two disturb more, so they must win by more than the tolerance. Cutting first divides the documents' work into
shares for the ranks, and then finds the tokens for each share, so a load can miss the limit by a token for each share.
"""

import heapq
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.fallback_balance import assign, loads_of, relieve

MILLION = 1_000_000
_MAX_WORK = 2**62 - 1  # The search adds two loads.
_ZIGZAG_SKEW = 8  # Zigzag order needs a second half that costs an eighth more than the first.
_WIDE_GAP = 4  # A wide gap is a quarter of the limit.
_NOTABLE_DELAY = 8  # Higher limits are tried while the best time is an eighth above the limit.


class _Piece(NamedTuple):
    document: int
    start: int
    stop: int
    rank: int


class _Draft(NamedTuple):
    pieces: list[_Piece]
    loads: list[int]
    time: int


@dataclass
class _Share:
    """A part of one document's work, before its tokens are chosen."""

    document: int
    work: int
    rank: int


@dataclass
class _Planner:
    lengths: list[int]
    owners: list[int]
    can_cut: list[int]
    nodes: list[int]
    linear: int
    quadratic: int
    window: int
    move_cost: int
    key_cost: int

    def __post_init__(self) -> None:
        self.ranks = len(self.nodes)
        self.costs = [self._work(length) for length in self.lengths]
        by_node: dict[int, list[int]] = {}
        for rank in sorted(range(self.ranks), key=self.nodes.__getitem__):
            by_node.setdefault(self.nodes[rank], []).append(rank)
        # The sets of ranks that even out their work, in turn.
        self.groups = [*(by_node.values() if len(by_node) > 1 else []), list(range(self.ranks))]

    def _work(self, tokens: int) -> int:
        """The cost of a document's first `tokens` tokens."""
        beyond = max(0, tokens - self.window)
        return self.linear * tokens + self.quadratic * (tokens * tokens - beyond * beyond) // 2

    def plan(self, tolerance_ppm: int) -> tuple[_Draft, list[int]]:
        """The best draft, and the loads before it."""
        if (total := sum(self.costs)) > _MAX_WORK:
            raise ValueError("the documents' total work overflows 2**62: give the costs in a larger unit")
        mean = -(-total // self.ranks)
        slack = min(total, mean * tolerance_ppm // MILLION)
        longest = max(self.lengths, default=0)
        dearest_token = self._work(longest) - self._work(max(0, longest - 1))
        uncut_costs = [0 if can_cut else cost for cost, can_cut in zip(self.costs, self.can_cut, strict=True)]
        limit = min(total, max([mean, dearest_token, *uncut_costs]) + slack)
        whole_limit = max(limit, min(total, max(self.costs, default=0) + slack))

        best = self._whole(self.owners)
        before = best.loads
        if best.time <= limit:
            return best, before

        def better(draft: _Draft, margin: int) -> _Draft:
            return draft if draft.time + margin < best.time else best

        searched = self._whole(relieve(self.costs, self.lengths, self.owners, self.ranks, whole_limit, self.groups))
        best = better(searched, 0)
        if max(searched.loads) - slack > whole_limit:
            places = assign(self.costs, self.lengths, self.owners, self.ranks, whole_limit, slack, None)
            best = better(self._whole(places), slack)
        if max(searched.loads) - slack > limit and any(self.can_cut):
            best = better(self._cut(limit), slack)
            delay = best.time - limit
            while delay > max(1, limit // _NOTABLE_DELAY):
                delay //= 2
                best = better(self._cut(limit + delay), slack)
        return best, before

    def _whole(self, places: list[int]) -> _Draft:
        pieces = [
            _Piece(document, 0, length, places[document] if length else self.owners[document])
            for document, length in enumerate(self.lengths)
        ]
        return self._estimate(pieces)

    def _cut(self, limit: int) -> _Draft:
        zigzags = [self._needs_zigzag(document, limit) for document in range(len(self.lengths))]
        # Each rank that a zigzag document touches fetches most of its keys, so it is spread only into wide gaps.
        excess = sum(cost - limit for cost, zigzag in zip(self.costs, zigzags, strict=True) if zigzag)
        has_wide_gaps = excess // self.ranks >= limit // _WIDE_GAP
        shares = self._move_shares(zigzags if has_wide_gaps else [False] * len(zigzags), limit)
        limit = self._separate_uncut(shares, limit)
        self._wrap_around(shares, limit)
        by_document: list[dict[int, int]] = [{} for _ in self.lengths]
        for share in shares:
            works = by_document[share.document]
            works[share.rank] = works.get(share.rank, 0) + share.work
        pieces = []
        for document, works in enumerate(by_document):
            pieces += self._pieces(document, works, zigzags[document])
        return self._estimate(pieces)

    def _needs_zigzag(self, document: int, limit: int) -> bool:
        """Zigzag order fetches half as many keys again, so it is kept for where plain cuts leave the tokens uneven."""
        if self.costs[document] - limit <= limit // 2:
            return False
        half = self.lengths[document] // 2
        first, second = self._work(half), self._work(2 * half) - self._work(half)
        return second - first > first // _ZIGZAG_SKEW

    def _move_shares(self, is_spread: list[bool], limit: int) -> list[_Share]:
        """Run the search with the documents that are too much for one rank taken apart.

        Such a one becomes shares that fill a rank each, because the fewer ranks it spans, the fewer keys travel.
        One to be spread only fills up its owner, and later goes on top of the other ranks' cheaper tokens.
        """
        other_costs = [0 if spread else cost for cost, spread in zip(self.costs, is_spread, strict=True)]
        loads = loads_of(other_costs, self.owners, self.ranks)
        documents, works, sizes = [], [], []
        for document, (cost, length, owner) in enumerate(zip(self.costs, self.lengths, self.owners, strict=True)):
            parts = [cost]
            if is_spread[document]:
                parts = [max(0, limit - loads[owner])]
                loads[owner] += parts[0]
            elif cost > limit:
                full = (cost - 1) // limit
                parts = [limit] * full + [cost - full * limit]
            for work in parts:
                documents.append(document)
                works.append(work)
                sizes.append(length if len(parts) == 1 else length * work // cost)
        owners = [self.owners[document] for document in documents]
        places = relieve(works, sizes, owners, self.ranks, limit, self.groups)
        return [
            _Share(document, self.costs[document] if is_spread[document] else work, rank)
            for document, work, rank in zip(documents, works, places, strict=True)
        ]

    def _separate_uncut(self, shares: list[_Share], limit: int) -> int:
        """Separate documents that cannot be cut and overfill a rank together. Returns the limit that they allow."""
        uncut = [share for share in shares if not self.can_cut[share.document]]
        works, sizes = [share.work for share in uncut], [self.lengths[share.document] for share in uncut]
        places = assign(works, sizes, [share.rank for share in uncut], self.ranks, limit, 0, None)
        for share, rank in zip(uncut, places, strict=True):
            share.rank = rank
        return max(limit, *loads_of(works, places, self.ranks))

    def _wrap_around(self, shares: list[_Share], limit: int) -> None:
        """Pour each rank's excess into the lightest ranks. Every cut brings one of its two ranks to the limit.

        The busiest rank goes first, and the lowest wins a tie. It gives from its largest share, the earliest on a
        tie, but last from one that fills a rank exactly.
        """
        loads = loads_of([share.work for share in shares], [share.rank for share in shares], self.ranks)
        held: list[list[_Share]] = [[] for _ in range(self.ranks)]
        for share in shares:
            if self.can_cut[share.document] and loads[share.rank] > limit:
                held[share.rank].append(share)
        for group in self.groups:
            receivers = sorted((loads[rank], rank) for rank in group if loads[rank] < limit)
            for _, sender in sorted((-loads[rank], rank) for rank in group if loads[rank] > limit):
                for share in sorted(held[sender], key=lambda share: (share.work == limit, -share.work)):
                    while receivers and share.work > 0 and loads[sender] > limit:
                        load, receiver = heapq.heappop(receivers)
                        work = min(share.work, loads[sender] - limit, limit - load)
                        shares.append(_Share(share.document, work, receiver))
                        share.work -= work
                        loads[sender] -= work
                        loads[receiver] += work
                        if loads[receiver] < limit:
                            heapq.heappush(receivers, (loads[receiver], receiver))

    def _pieces(self, document: int, works: dict[int, int], zigzag: bool) -> list[_Piece]:
        """Give each rank the tokens for its work: from the front, or in zigzag order from both ends.

        The order is the one that fetches the fewest keys: the least work first, or in zigzag order the most.
        The lowest rank wins a tie, and a bound halfway between two tokens takes the later one.
        """
        length = self.lengths[document]
        if len(works) == 1:
            return [_Piece(document, 0, length, next(iter(works)) if length else self.owners[document])]

        def ends(tokens: int) -> tuple[int, int]:
            back = tokens // 2 if zigzag else 0
            return tokens - back, length - back

        def work_of(tokens: int) -> int:
            front, back = ends(tokens)
            return self._work(front) + self.costs[document] - self._work(back)

        ranks = sorted(works, key=lambda rank: (-works[rank] if zigzag else works[rank], rank))
        fronts, backs, taken = [], [], 0
        for rank, target in zip(ranks, accumulate(works[rank] for rank in ranks), strict=True):
            tokens = length if rank == ranks[-1] else bisect_left(range(length), target, taken, key=work_of)
            if rank != ranks[-1] and tokens > taken and target - work_of(tokens - 1) < work_of(tokens) - target:
                tokens -= 1
            (start, back_stop), (stop, back_start) = ends(taken), ends(tokens)
            fronts.append(_Piece(document, start, stop, rank))
            backs.append(_Piece(document, back_start, back_stop, rank))
            taken = tokens
        pieces: list[_Piece] = []
        for piece in fronts + backs[::-1]:
            if pieces and pieces[-1].rank == piece.rank:
                pieces[-1] = pieces[-1]._replace(stop=piece.stop)
            elif piece.start < piece.stop:
                pieces.append(piece)
        return pieces

    def _estimate(self, pieces: list[_Piece]) -> _Draft:
        loads, sent, received, keys_sent, keys_received = ([0] * self.ranks for _ in range(5))
        first = 0
        for index, (document, start, stop, rank) in enumerate(pieces):
            is_whole = stop - start == self.lengths[document]
            loads[rank] += self.costs[document] if is_whole else self._work(stop) - self._work(start)
            if rank != self.owners[document]:
                sent[self.owners[document]] += stop - start
                received[rank] += stop - start
            if start == 0:
                first = index
            elif stop == self.lengths[document]:
                self._count_keys(pieces[first : index + 1], keys_sent, keys_received)
        exchanges = self.move_cost * max(sent + received) + self.key_cost * max(keys_sent + keys_received)
        return _Draft(pieces, loads, max(loads) + exchanges)

    def _count_keys(self, pieces: list[_Piece], sent: list[int], received: list[int]) -> None:
        """Add the keys that one document's pieces exchange. A rank fetches each key once."""
        stops = [piece.stop for piece in pieces]
        known: dict[int, int] = {}  # Where each rank's last piece stopped.
        reader_steps = [0] * len(pieces)  # The change, at each piece, in the number of ranks that fetch all of it.
        for index, (_, start, stop, rank) in enumerate(pieces):
            begin = max(known.get(rank, 0), start - self.window + 1)
            known[rank] = stop
            if begin < start:
                source = bisect_right(stops, begin)
                received[rank] += start - begin
                sent[pieces[source].rank] += stops[source] - begin
                reader_steps[source + 1] += 1
                reader_steps[index] -= 1
        for piece, readers in zip(pieces, accumulate(reader_steps), strict=True):
            sent[piece.rank] += readers * (piece.stop - piece.start)


def plan_tokens(
    lengths: IntArray,
    owners: IntArray,
    can_cut: IntArray,
    nodes: IntArray,
    linear: int,
    quadratic: int,
    window: int,
    move_cost: int,
    key_cost: int,
    tolerance_ppm: int,
) -> tuple[IntArray, ...]:
    """The fields of a `TokenPlan`."""
    arrays = lengths.tolist(), owners.tolist(), can_cut.tolist(), nodes.tolist()
    best, before = _Planner(*arrays, linear, quadratic, window, move_cost, key_cost).plan(tolerance_ppm)
    columns = np.array(best.pieces, dtype=np.int64).reshape(-1, 4).T.copy()
    return *columns, np.array(before, dtype=np.int64), np.array(best.loads, dtype=np.int64)
