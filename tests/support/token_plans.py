"""What a token plan promises, worked out token by token and without the planner's formulas."""

from collections import Counter

import numpy as np


def token_costs(length, linear, quadratic, window=None):
    """Token i attends to i keys and half of its own, or to a full window. Sums of halves are rounded down."""
    half_keys = np.minimum(2 * np.arange(length) + 1, 2 * (window or length))
    return linear + np.diff(np.cumsum(quadratic * half_keys) // 2, prepend=0)


def check_pieces(plan, lengths, owners, world_size, can_cut=True):
    """The pieces cover each document in order, and only those that may be cut are."""
    assert all(field.dtype == np.int64 for field in plan)
    pieces = list(zip(*(field.tolist() for field in plan[:4]), strict=True))
    assert pieces == sorted(pieces) and {piece[0] for piece in pieces} == set(range(len(lengths)))
    reached, last_rank, can_cut = Counter(), {}, np.broadcast_to(can_cut, len(lengths))
    for document, start, stop, rank in pieces:
        assert start == reached[document] and 0 <= rank < world_size and rank != last_rank.get(document)
        assert start < stop or (lengths[document], rank) == (0, owners[document])
        assert can_cut[document] or stop - start == lengths[document]
        reached[document], last_rank[document] = stop, rank
    assert [reached[document] for document in range(len(lengths))] == list(lengths)


def ranks_by_token(plan, lengths):
    return np.split(np.repeat(plan.ranks, plan.stops - plan.starts), np.cumsum(lengths, dtype=np.int64))[:-1]


def loads_and_time(token_ranks, owners, world_size, *, linear, quadratic, window=None, move_cost=0, key_cost=0):
    """Each rank's work, and the documented estimate of the time, given an array of ranks for each document."""
    loads = np.zeros(world_size, dtype=np.int64)
    moves, keys = np.zeros((2, world_size, world_size), dtype=np.int64)  # By sender and receiver.
    for ranks, owner in zip(token_ranks, owners, strict=True):
        np.add.at(loads, ranks, token_costs(len(ranks), linear, quadratic, window))
        np.add.at(moves[owner], ranks[ranks != owner], 1)
        distance = np.subtract.outer(np.arange(len(ranks)), np.arange(len(ranks)))
        attends = (distance >= 0) & (distance < (window or len(ranks)))
        for reader in set(ranks.tolist()):
            np.add.at(keys[:, reader], ranks[attends[ranks == reader].any(0) & (ranks != reader)], 1)
    moved, fetched = (max(traffic.sum(0).max(), traffic.sum(1).max()) for traffic in (moves, keys))
    return loads.tolist(), int(loads.max() + move_cost * moved + key_cost * fetched)
