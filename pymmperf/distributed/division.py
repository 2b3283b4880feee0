"""`Division`: which rows of one dimension each rank holds, and the copies between the whole and the shards."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments.copy import copy_segments

# A table lists every run once for each slab (each index before `dim`). Beyond this, strided copies are cheaper.
_FEW_SLABS = 16


def with_rows(shape: Sequence[int], dim: int, rows: int) -> tuple[int, ...]:
    return *shape[:dim], rows, *shape[dim + 1 :]


class Division:
    """Shard r has `sizes[r]` rows. Each of the `runs`, (rank, offset in its shard, start in the whole, length),
    fills some of them, and the rest are padding. Runs are sorted by rank and offset, and cover every row of the
    whole, some perhaps more than once. Nothing here communicates or is meant to be differentiated.

    Collectives carry shards as *blocks*: each shard contiguous, laid end to end in a flat tensor in rank order.
    """

    def __init__(self, length: int, sizes: IntArray, runs: IntArray) -> None:
        self.length, self.sizes, self.runs = length, sizes, runs
        held = int(runs[:, 3].sum())
        self._repeats_rows, self._has_padding = held > length, held < sizes.sum()
        in_order = np.array_equal(runs[:, 2], starts_of(runs[:, 3]))
        self._is_plain_split = in_order and not self._repeats_rows and not self._has_padding
        self.is_even_split = self._is_plain_split and length > 0 and bool((sizes == sizes[0]).all())
        self._tables: dict[tuple[str, int], Tensor] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Division.__init__(self, state["length"], state["sizes"], state["runs"])  # The rest varies with the release.

    @cached_property
    def evened(self) -> "Division":
        """The same division with every shard padded at its end to the longest, as an all-gather needs."""
        return Division(self.length, np.full_like(self.sizes, self.sizes.max()), self.runs)

    def places(self) -> tuple[IntArray, IntArray]:
        """Return, for each row of the whole, its rank and its row there."""
        ranks, offsets, starts, lengths = self.runs[np.argsort(self.runs[:, 2])].T
        return np.repeat(ranks, lengths), np.repeat(offsets - starts, lengths) + np.arange(self.length)

    def shard(self, whole: Tensor, rank: int, dim: int, fill: float, scale: float, backend: str) -> Tensor:
        return copy_segments(whole, self._own_table(rank), dim, 1, [int(self.sizes[rank])], fill, scale, False, backend)

    def place_shard(self, shard: Tensor, rank: int, dim: int, scale: float, backend: str) -> Tensor:
        """Return a whole that is 0 in the rows of other ranks."""
        return copy_segments(shard, self._own_table(rank), dim, 1, [self.length], 0, scale, True, backend)

    def to_blocks(self, whole: Tensor, dim: int, backend: str) -> Tensor:
        """Return the blocks, padded with 0, in at most one pass. They may share the memory of `whole`."""
        slabs, row = math.prod(whole.shape[:dim]), math.prod(whole.shape[dim + 1 :])
        rows = slabs * int(self.sizes.sum())
        if self._is_plain_split and slabs == 1:
            return whole.reshape(-1)
        if self._suits_table(slabs) and (whole.is_contiguous() or len(self.runs) > 2 * len(self.sizes)):
            source = whole.reshape(slabs * self.length, row)
            return copy_segments(source, self._table("to_blocks", slabs), 0, 1, [rows], 0, 1.0, False, backend).view(-1)
        if self.is_even_split:  # One transposing copy, rather than a copy for each rank.
            return whole.unflatten(dim, (len(self.sizes), int(self.sizes[0]))).movedim(dim, 0).contiguous().view(-1)
        blocks = whole.new_zeros(rows * row) if self._has_padding else whole.new_empty(rows * row)
        for in_whole, in_block in self._run_views(whole, blocks, dim):
            in_block.copy_(in_whole)
        return blocks

    def from_blocks(self, blocks: Tensor, shape: Sequence[int], dim: int, scale: float, backend: str) -> Tensor:
        """Return the whole, of that `shape`, times `scale`, in at most one pass. Copies of a row add up."""
        slabs, row = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        if self._is_plain_split and slabs == 1 and scale == 1:
            return blocks.view(shape)
        if self._suits_table(slabs):
            source, rows = blocks.view(slabs * int(self.sizes.sum()), row), slabs * self.length
            return copy_segments(
                source, self._table("from_blocks", slabs), 0, 1, [rows], 0, scale, False, backend
            ).view(shape)
        if self._repeats_rows:
            total = blocks.new_zeros(shape, dtype=torch.promote_types(blocks.dtype, torch.float32))
            for in_whole, in_block in self._run_views(total, blocks, dim):
                in_whole.add_(in_block, alpha=scale)
            return total.to(blocks.dtype)
        if self.is_even_split and scale == 1:
            shards = blocks.view(len(self.sizes), *with_rows(shape, dim, int(self.sizes[0])))
            return shards.movedim(0, dim).contiguous().view(shape)
        whole = blocks.new_empty(shape)
        for in_whole, in_block in self._run_views(whole, blocks, dim):
            if scale == 1:
                in_whole.copy_(in_block)
            else:
                torch.mul(in_block, scale, out=in_whole)
        return whole

    def block_sizes(self, shape: Sequence[int], dim: int) -> list[int]:
        """Return the elements of each block, for tensors of that `shape` but for `dim`."""
        return (self.sizes * math.prod(with_rows(shape, dim, 1))).tolist()

    def _suits_table(self, slabs: int) -> bool:
        return not self._repeats_rows and slabs <= max(_FEW_SLABS, len(self.runs))

    def _run_views(self, whole: Tensor, blocks: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
        flat_shards = zip(blocks.split(self.block_sizes(whole.shape, dim)), self.sizes.tolist(), strict=True)
        shards = [block.view(with_rows(whole.shape, dim, size)) for block, size in flat_shards]
        for rank, offset, start, length in self.runs.tolist():
            yield whole.narrow(dim, start, length), shards[rank].narrow(dim, offset, length)

    def _own_table(self, rank: int) -> Tensor:
        if ("own", rank) not in self._tables:
            self._tables["own", rank] = torch.from_numpy(self.runs[self.runs[:, 0] == rank].take([2, 1, 3], axis=1))
        return self._tables["own", rank]

    def _table(self, direction: str, slabs: int) -> Tensor:
        """Return the table between the rows of all slabs of the whole and the rows of all blocks."""
        if (direction, slabs) not in self._tables:
            ranks, offsets, starts, lengths = self.runs.T
            slab = np.arange(slabs)[:, None]
            in_whole = (slab * self.length + starts).ravel()
            in_blocks = (slabs * starts_of(self.sizes)[ranks] + slab * self.sizes[ranks] + offsets).ravel()
            sources, targets = (in_whole, in_blocks) if direction == "to_blocks" else (in_blocks, in_whole)
            table = np.stack([sources, targets, np.tile(lengths, slabs)], axis=1)
            self._tables[direction, slabs] = torch.from_numpy(table[np.argsort(targets, kind="stable")])
        return self._tables[direction, slabs]


@lru_cache(maxsize=64)
def contiguous_division(*lengths: int) -> Division:
    """Give each rank the next so many rows. Equal divisions are shared, and so are their tables."""
    sizes = np.array(lengths, dtype=np.int64)
    runs = np.stack([np.arange(len(sizes)), np.zeros_like(sizes), starts_of(sizes), sizes], axis=1)
    return Division(int(sizes.sum()), sizes, runs[sizes > 0])
