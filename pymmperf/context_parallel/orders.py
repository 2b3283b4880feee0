"""The divisions of a sequence (contiguous, zigzag, hybrid) and of attention heads."""

from functools import lru_cache

import numpy as np

from pymmperf.distributed.division import Division, contiguous_division
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.zigzag import zigzag_blocks


def divide_sequence(bounds: IntArray, padded_bounds: IntArray, rings: int, sizes: IntArray) -> Division:
    """Pad each document at its end, put the documents in zigzag order for `rings` ranks, and split that by `sizes`.

    One ring leaves the order alone. With as many rings as ranks, equal sizes are the zigzag shards themselves.
    """
    lengths, padded_lengths = np.diff(bounds), np.diff(padded_bounds)
    # [rings, documents, blocks that a ring takes of a document]
    ring = np.arange(rings)[:, None, None]
    blocks = np.concatenate(zigzag_blocks(ring, rings), axis=2) if rings > 1 else ring
    block_lengths = padded_lengths[:, None] // blocks.size
    in_document = blocks * block_lengths
    starts = (bounds[:-1, None] + in_document).ravel()
    tokens = np.clip(lengths[:, None] - in_document, 0, block_lengths).ravel()
    positions = starts_of(np.broadcast_to(block_lengths, in_document.shape).ravel())

    # A run ends where its block's tokens do, or its rank's shard.
    shard_starts = starts_of(sizes)
    splits = np.union1d(np.append(positions, shard_starts), padded_bounds[-1:])
    block, ranks = (np.searchsorted(edges, splits[:-1], side="right") - 1 for edges in (positions, shard_starts))
    in_block = splits[:-1] - positions[block]
    run_lengths = np.minimum(np.diff(splits), tokens[block] - in_block)
    runs = np.stack([ranks, splits[:-1] - shard_starts[ranks], starts[block] + in_block, run_lengths], axis=1)
    return Division(int(bounds[-1]), sizes, _merged(runs[run_lengths > 0]))


def _merged(runs: IntArray) -> IntArray:
    if len(runs) == 0:
        return runs
    continues = (runs[1:, 0] == runs[:-1, 0]) & (runs[1:, 1:3] == runs[:-1, 1:3] + runs[:-1, 3:]).all(axis=1)
    firsts = np.flatnonzero(np.append(True, ~continues))
    return np.column_stack([runs[firsts, :3], np.add.reduceat(runs[:, 3], firsts)])


@lru_cache(maxsize=64)
def divide_heads(query_heads: int, key_heads: int, ranks: int) -> tuple[Division, Division]:
    """Return the division of the query heads, and that of the key or value heads that they read.

    On each rank every key head serves the same number of consecutive query heads, as attention kernels expect.
    A key head is repeated only as far as that needs.
    """
    # Unlike near-equal sizes, these bounds fall between groups whenever `ranks` divides `key_heads` or the reverse.
    bounds = np.arange(ranks + 1) * query_heads // ranks
    key_of_query = np.arange(query_heads) // (query_heads // key_heads)
    runs, sizes = [], []
    for rank in range(ranks):
        keys, readers = np.unique(key_of_query[bounds[rank] : bounds[rank + 1]], return_counts=True)
        keys = np.repeat(keys, readers // np.gcd.reduce(readers))
        runs += [(rank, offset, key, 1) for offset, key in enumerate(keys)]
        sizes.append(len(keys))
    return contiguous_division(*np.diff(bounds)), Division(key_heads, np.array(sizes), _merged(np.array(runs)))
