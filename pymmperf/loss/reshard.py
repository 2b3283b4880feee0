"""Spreading the labelled tokens evenly over the context-parallel ranks, so that all do the same work in the head."""

import numpy as np
import torch
from torch import Tensor

from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.greedy import dist_sort


def reshard_tokens(
    hidden: Tensor, tokens: IntArray, sharding: SequenceSharding, destinations: IntArray | None = None
) -> tuple[Tensor, IntArray]:
    """Return the rows [k, H] of the `tokens` that this rank is assigned, and which tokens they are. Differentiable.

    Args:
        hidden: this rank's shard, [..., its tokens, H]. It needs a gradient on all ranks or on none.
        tokens: indices into the flattened whole batch, the same on all ranks.
        destinations: a rank for each token. By default the ranks' counts end within 1 of each other, and only
            surplus rows move.
    """
    group = sharding.group
    samples, positions = np.divmod(tokens, max(sharding.length, 1))
    owners, offsets = (of_position[positions] for of_position in sharding.division.places())
    order = np.argsort(owners, kind="stable")
    tokens, owners, rows = tokens[order], owners[order], (samples * hidden.shape[-2] + offsets)[order]
    destinations = _even_destinations(owners, group.size()) if destinations is None else destinations[order]

    # An item of the plan is a run of tokens that share an owner and a destination.
    firsts = np.flatnonzero(np.diff(owners * group.size() + destinations, prepend=-1))
    plan = ExchangePlan(owners[firsts], destinations[firsts], group)
    own = hidden.flatten(0, -2).index_select(0, torch.from_numpy(rows[owners == group.rank()]).to(hidden.device))
    return plan.dispatch([own], [np.diff(firsts, append=len(tokens))])[0], tokens[destinations == group.rank()]


def _even_destinations(sorted_owners: IntArray, ranks: int) -> IntArray:
    counts = np.bincount(sorted_owners, minlength=ranks)
    transfers, _ = dist_sort(counts)
    np.fill_diagonal(transfers, counts - transfers.sum(axis=1))
    return np.repeat(np.tile(np.arange(ranks), ranks), transfers.ravel())
