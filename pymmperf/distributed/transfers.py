"""`Transfers`: moving the items of several ragged tensors between ranks in one `all_to_all_single`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.distributed.collectives import as_bytes, start_all_to_all
from pymmperf.distributed.tensor_meta import main_device, row_bytes
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import positions_of, starts_of
from pymmperf.ops.rank_table.balance import sum_by_rank, turns_of
from pymmperf.ops.segments import take_segments
from pymmperf.ops.segments.copy import copy_segments

_ALIGNMENT = 16  # Each tensor's block of a buffer starts at a multiple of this, so that any dtype can view it.


class Ragged(NamedTuple):
    """How a tensor divides into items."""

    dim: int
    lengths: IntArray
    """The rows of every item, on all ranks."""


class _Local(NamedTuple):
    """This rank's part of the transfers."""

    sent: IntArray
    """Indices into the transfers, sorted by target."""
    sent_from: IntArray
    """Their items' places in `held`."""
    received: IntArray
    """Indices into the transfers, sorted by source."""
    parts: IntArray
    """What the result is made of: places in `held` followed by `received`."""
    slots: IntArray
    """Each part's place in `wanted`."""
    copies: IntArray
    """How many earlier parts have the same slot. Parts are sorted by this, and then by slot."""


@dataclass(frozen=True, eq=False)
class Transfers:
    """Rank `sources[k]` gives item `items[k]` to rank `targets[k]`, which may be itself. All ranks have this table.

    This rank's tensors join the items `held`, and its results join the items `wanted`. A held item may go to any
    number of ranks. A wanted item is the sum of the copies that arrive, so zeros if none does.
    """

    items: IntArray
    sources: IntArray
    targets: IntArray
    held: IntArray
    wanted: IntArray
    group: dist.ProcessGroup

    def reversed(self) -> "Transfers":
        return Transfers(self.items, self.targets, self.sources, self.wanted, self.held, self.group)

    @cached_property
    def moved(self) -> IntArray:
        """The items that change rank anywhere in the group, once for each transfer."""
        return self.items[self.sources != self.targets]

    @cached_property
    def _local(self) -> _Local:
        rank = self.group.rank()
        sent = np.flatnonzero((self.sources == rank) & (self.targets != rank))
        sent = sent[np.argsort(self.targets[sent], kind="stable")]
        incoming = np.flatnonzero(self.targets == rank)
        incoming = incoming[np.argsort(self.sources[incoming], kind="stable")]
        is_kept = self.sources[incoming] == rank
        parts = len(self.held) + np.cumsum(~is_kept) - 1
        parts[is_kept] = positions_of(self.items[incoming[is_kept]], self.held)
        slots = positions_of(self.items[incoming], self.wanted)
        order = np.argsort(slots, kind="stable")
        copies = turns_of(slots[order])
        order = order[np.argsort(copies, kind="stable")]
        sent_from = positions_of(self.items[sent], self.held)
        return _Local(sent, sent_from, incoming[~is_kept], parts[order], slots[order], np.sort(copies))

    def start(self, tensors: Sequence[Tensor], layouts: Sequence[Ragged]) -> Callable[[], list[Tensor]]:
        """Start the collective, if any item changes rank. Calling the result waits for new, contiguous tensors."""
        local, ranks = self._local, self.group.size()
        pairs = list(zip(tensors, layouts, strict=True))
        if len(self.moved) == 0:
            return lambda: [self._assemble(x, layout, {}) for x, layout in pairs]

        def block_rows(indices: IntArray, peers: IntArray) -> IntArray:
            """Return [ranks, tensors], which is also the order of the blocks in a buffer."""
            return np.stack([sum_by_rank(n[self.items[indices]], peers[indices], ranks) for _, n in layouts], axis=1)

        widths = np.array([row_bytes(x, dim) for x, (dim, _) in pairs])
        alignment, received_rows = _ALIGNMENT if len(pairs) > 1 else 1, block_rows(local.received, self.sources)
        sent, received = block_rows(local.sent, self.targets) * widths, received_rows * widths
        sent_blocks, received_blocks = sent + -sent % alignment, received + -received % alignment
        buffer = self._pack(pairs, sent_blocks - sent)
        wait = start_all_to_all(buffer, sent_blocks.sum(1).tolist(), received_blocks.sum(1).tolist(), self.group)

        def finish() -> list[Tensor]:
            arrived, offsets, results = wait(), starts_of(received_blocks.ravel()).reshape(ranks, -1), []
            for index, (x, layout) in enumerate(pairs):
                blocks, row_shape = {}, x.shape[: layout.dim] + x.shape[layout.dim + 1 :]
                for rank in np.flatnonzero(received[:, index]).tolist():
                    raw = arrived.narrow(0, int(offsets[rank, index]), int(received[rank, index])).to(x.device)
                    blocks[rank] = raw.view(x.dtype).view(-1, *row_shape).movedim(0, layout.dim)
                results.append(self._assemble(x, layout, blocks))
            return results

        return finish

    def _pack(self, pairs: list[tuple[Tensor, Ragged]], padding: IntArray) -> Tensor:
        """Write the send buffer in one pass over the rows that leave."""
        local, device = self._local, main_device([x for x, _ in pairs])
        targets, pieces = self.targets[local.sent], []
        for index, (x, (dim, all_lengths)) in enumerate(pairs):
            rows, width = x.movedim(dim, 0), row_bytes(x, dim)
            starts, lengths = starts_of(all_lengths[self.held])[local.sent_from], all_lengths[self.items[local.sent]]
            if len(pairs) == 1:
                return as_bytes(take_segments(rows, starts, lengths))
            if not rows.is_contiguous() or rows.device != device:
                rows, starts = take_segments(rows, starts, lengths).to(device), starts_of(lengths)
            flat = as_bytes(rows)
            for rank, start, _, length in _merge_runs(targets, starts, starts_of(lengths), lengths):
                pieces.append((rank, index, flat[start * width : (start + length) * width]))
        zeros = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=device)
        pieces += [(rank, index, zeros[: padding[rank, index]]) for rank, index in np.argwhere(padding).tolist()]
        return torch.cat([zeros[:0], *(piece for *_, piece in sorted(pieces, key=lambda piece: piece[:2]))])

    def _assemble(self, x: Tensor, layout: Ragged, blocks: dict[int, Tensor]) -> Tensor:
        """Write the result in one pass, from the rows of `x` and the `blocks` that came from other ranks."""
        (dim, all_lengths), local, own_rank = layout, self._local, self.group.rank()
        held, received, wanted = (all_lengths[each] for each in (self.held, self.items[local.received], self.wanted))
        shape = (*x.shape[:dim], rows := int(wanted.sum()), *x.shape[dim + 1 :])
        if 0 in shape:
            return x.new_empty(shape)
        sources, offsets = self.sources[local.received], starts_of(received)
        ranks = np.append(np.full(len(held), own_rank), sources)[local.parts]
        starts = np.append(starts_of(held), offsets - offsets[np.searchsorted(sources, sources)])[local.parts]
        runs = np.stack([ranks, starts, starts_of(wanted)[local.slots], wanted[local.slots]])
        firsts, later = (list(_merge_runs(*runs[:, mask])) for mask in (local.copies == 0, local.copies > 0))

        blocks = blocks | {own_rank: x}
        if all(rank == own_rank for rank, *_ in firsts):
            table = torch.from_numpy(np.array(firsts, dtype=np.int64).reshape(-1, 4)[:, 1:].copy())
            result = copy_segments(x, table, dim, 1, [rows], 0, 1.0, False, requested_backend())
        else:
            views, end = [], 0
            for rank, start, target, length in [*firsts, (own_rank, 0, rows, 0)]:
                if target > end:
                    views.append(x.new_zeros(*shape[:dim], target - end, *shape[dim + 1 :]))
                views.append(blocks[rank].narrow(dim, start, length))
                end = target + length
            result = torch.cat(views[:-1], dim).contiguous()
        if local.copies.max(initial=0) > 1 and x.is_floating_point():  # A 16-bit sum is rounded only once.
            result = result.to(torch.promote_types(x.dtype, torch.float32))
        for rank, start, target, length in later:
            result.narrow(dim, target, length).add_(blocks[rank].narrow(dim, start, length))
        return result.to(x.dtype)


def _merge_runs(ranks: IntArray, starts: IntArray, targets: IntArray, lengths: IntArray) -> Iterator[tuple[int, ...]]:
    """Yield (rank, start, target, length), without empty runs, and with runs that continue each other joined."""
    ranks, starts, targets, lengths = (column[lengths > 0] for column in (ranks, starts, targets, lengths))
    begins = np.ones(len(ranks), dtype=bool)
    begins[1:] = (np.diff(ranks) != 0) | (np.diff(starts) != lengths[:-1]) | (np.diff(targets) != lengths[:-1])
    firsts = np.flatnonzero(begins)
    columns = ranks[firsts], starts[firsts], targets[firsts], np.add.reduceat(lengths, firsts)
    return zip(*(column.tolist() for column in columns), strict=True)
