"""Two-way attention within windows and images, in a few batched calls. Pieces of an image may be on other ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.upload import upload
from pymmperf.backend.flag import requested_backend
from pymmperf.balance.encoder.pieces import Runs, Share
from pymmperf.balance.tokens.attention import Attend, Kernel
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.transfers import Transfers
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments.copy import copy_segments

# Attention over this few rows is a small part of a block, so padding it costs less than further calls.
_MAX_PADDED_LENGTH, _MAX_WASTE, _PAIRS_PER_CALL = 256, 1.0, 64**2
_MIN_UNPADDED_ROWS = 1024  # So many rows of one length get a call of their own, which needs no copy and no mask.


class KeyExchange:
    """Gives every piece of a cut image the keys and values of the whole image, in any order.

    Args:
        images: those that this rank has cells of, in its order.
        cell_rows: the patches in a cell.
    """

    def __init__(self, runs: Runs, images: IntArray, cell_rows: int, group: dist.ProcessGroup) -> None:
        all_images, ranks, cells = runs.pieces(group.size())
        counts = np.bincount(all_images)
        is_cut = counts[all_images] > 1
        all_images, ranks, self.lengths = all_images[is_cut], ranks[is_cut], cells[is_cut] * cell_rows

        def pieces_of(images: IntArray) -> IntArray:
            firsts, sizes = np.searchsorted(all_images, images), counts[images]
            return np.arange(sizes.sum()) + np.repeat(firsts - starts_of(sizes), sizes)

        sent, wanted = np.repeat(np.arange(len(ranks)), counts[all_images]), pieces_of(images[counts[images] > 1])
        held = wanted[ranks[wanted] == group.rank()]
        transfers = Transfers(sent, ranks[sent], ranks[pieces_of(all_images)], held, wanted, group)
        self.plan, self.held_rows = ExchangePlan.from_transfers(len(ranks), transfers), int(self.lengths[held].sum())


class _Batch(NamedTuple):
    lengths: IntArray
    pad: Tensor | None
    """The segment copy's table, if the lengths have to be padded."""


class _Calls:
    """Segments of rows that attend to themselves, in batches. The pieces of cut images come after the batches."""

    def __init__(self, segments: IntArray, is_cut: np.ndarray, cell_rows: int, kernel: Kernel) -> None:
        """`segments` holds the segment of every cell."""
        lengths, whole = np.bincount(segments) * cell_rows, np.flatnonzero(~is_cut)
        groups = [whole] if kernel == "flash" else [whole[each] for each in batch_by_length(lengths[whole])]
        groups = [each for each in groups if len(each)]
        self.batches = [
            _Batch(lengths[each], None if kernel == "flash" else _pad_table(lengths[each])) for each in groups
        ]
        self.sizes = [int(batch.lengths.sum()) for batch in self.batches] + [int(lengths[is_cut].sum())]
        places = np.argsort(np.concatenate([*groups, np.flatnonzero(is_cut)]))
        self.order = np.argsort(places[segments], kind="stable")
        """The cells, in the order that the calls need."""


def batch_by_length(lengths: IntArray) -> list[IntArray]:
    """Return the indices of the segments that share each call. Segments that share none keep their order."""
    values, counts = np.unique(lengths, return_counts=True)
    calls, longest, rows, pairs = np.arange(len(values)), -1, 0, 0
    for index in reversed(range(len(values))):
        length, count = int(values[index]), int(counts[index])
        if length > _MAX_PADDED_LENGTH or length * count >= _MIN_UNPADDED_ROWS:
            continue
        rows, pairs = rows + count, pairs + count * length**2
        if longest < 0 or rows * int(values[longest]) ** 2 > (1 + _MAX_WASTE) * pairs + _PAIRS_PER_CALL:
            longest, rows, pairs = index, count, count * length**2
        calls[index] = longest
    by_segment = calls[np.searchsorted(values, lengths)]
    return sorted((np.flatnonzero(by_segment == call) for call in np.unique(calls)), key=lambda each: each[0])


def _pad_table(lengths: IntArray) -> Tensor | None:
    if lengths.min() == lengths.max():
        return None
    return torch.from_numpy(np.stack([starts_of(lengths), np.arange(len(lengths)) * lengths.max(), lengths], axis=1))


def _order_table(order: IntArray, cell_rows: int) -> Tensor | None:
    """Return the table that puts cells in this order, or None if they are in it."""
    firsts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    table = np.stack([order[firsts], firsts, np.diff(firsts, append=len(order))], axis=1) * cell_rows
    return torch.from_numpy(table) if len(table) > 1 else None


def _copy(x: Tensor, table: Tensor | None, shape: Sequence[int], reverse: bool = False) -> Tensor:
    """Copy the rows in the first two dims of `x` into rows of this shape."""
    return x if table is None else copy_segments(x, table, 0, 2, shape, 0, 1.0, reverse, requested_backend())


class ImageAttention:
    """The attention of all blocks in one call of an encoder. It plans on the host, and makes no host sync."""

    def __init__(self, share: Share, keys: KeyExchange | None, kernel: Kernel) -> None:
        self._keys, self._kernel, cell_rows = keys, kernel, share.geometry.merge**2
        self.order = np.arange(len(share.cells))
        """The order in which the blocks must get the cells: window by window, with like windows together."""
        if share.geometry.window is not None:
            self._windows = _Calls(share.windows, np.zeros(share.windows.max() + 1, dtype=bool), cell_rows, kernel)
            self.order = self._windows.order
        self._images = _Calls(share.pieces[self.order], share.is_cut, cell_rows, kernel)
        self._by_image = _order_table(self._images.order, cell_rows)
        self._cut_queries = share.counts[share.is_cut] * cell_rows
        self._cut_keys = share.shapes[share.is_cut].prod(axis=1) * cell_rows
        self._shared: dict[Any, Any] = {}
        """Masks and bounds, which are made once for all blocks."""

    def __call__(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, is_full: bool) -> Tensor:
        """From [1, heads, patches, dim] to [1, patches, heads, dim]. With cuts, a full block makes one all-to-all."""
        calls, table = (self._images, self._by_image) if is_full else (self._windows, None)
        shape, keys = [1, query.shape[2]], self._keys if is_full else None
        # Under autocast, rotary tables may leave queries and keys in fp32, and attention would round them anyway.
        rows = (_copy(_cast(x, value.dtype).transpose(1, 2), table, shape) for x in (query, key, value))
        *whole, cut = zip(*(x.split(calls.sizes, 1) for x in rows), strict=True)
        arriving = None
        if keys is not None:
            arriving = keys.plan.dispatch([x.squeeze(0) for x in cut[1:]], [keys.lengths] * 2, async_op=True)
        try:
            outputs = [self._attend(attend, batch, *parts) for batch, parts in zip(calls.batches, whole, strict=True)]
        finally:
            arrived = [] if arriving is None else [x[None] for x in arriving.wait()]
        if calls.sizes[-1]:
            outputs += self._attend_cut(attend, cut[0], *arrived)
        else:  # These are empty, but they bring this rank into the exchange of the gradients.
            outputs += [x.to(outputs[0].dtype) for x in arrived]
        return _copy(outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), table, shape, reverse=True)

    def _attend(self, attend: Attend, batch: _Batch, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._kernel == "flash":
            return self._attend_varlen(attend, query, key, value, batch.lengths, batch.lengths)
        if len(batch.lengths) == 1:
            return attend(*_heads_first(query, key, value), None)
        shape = [len(batch.lengths), int(batch.lengths.max())]
        if batch.pad is None:
            q, k, v = _heads_first(*(x.view(*shape, *x.shape[2:]) for x in (query, key, value)))
            return attend(q, k, v, None).reshape(query.shape)
        q, k, v = _heads_first(*(_copy(x, batch.pad, shape) for x in (query, key, value)))
        return _copy(attend(q, k, v, self._mask(batch.lengths, value)), batch.pad, query.shape[:2], reverse=True)

    def _attend_cut(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self._kernel == "flash":
            return [self._attend_varlen(attend, query, key, value, self._cut_queries, self._cut_keys)]
        queries, keys = self._cut_queries.tolist(), self._cut_keys.tolist()
        pieces = zip(query.split(queries, 1), key.split(keys, 1), value.split(keys, 1), strict=True)
        return [attend(*_heads_first(*piece), None) for piece in pieces]

    def _attend_varlen(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, queries: IntArray, keys: IntArray
    ) -> Tensor:
        if (name := (queries.tobytes(), keys.tobytes(), query.device)) not in self._shared:
            # The NPU's call reads them on the host.
            device = torch.device("cpu") if query.device.type == "npu" else query.device
            self._shared[name] = {}
            for suffix, lengths in (("q", queries), ("k", keys)):
                bounds = upload(np.append(0, lengths.cumsum()).astype(np.int32), device)
                self._shared[name] |= {f"cu_seq_lens_{suffix}": bounds, f"max_length_{suffix}": int(lengths.max())}
        return attend(*_heads_first(query, key, value), None, **self._shared[name])

    def _mask(self, lengths: IntArray, like: Tensor) -> Tensor:
        """Hide the padding among the keys. Padded queries see the real keys, so they give no NaN."""
        if (name := (lengths.tobytes(), like.dtype, like.device)) not in self._shared:
            mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])[:, None, None]
            if self._kernel != "sdpa" or like.device.type != "npu":  # There, transformers wants a boolean one.
                mask = torch.full(mask.shape, torch.finfo(like.dtype).min, dtype=like.dtype, device="cpu").masked_fill(
                    mask, 0
                )
            self._shared[name] = upload(mask, like.device).expand(-1, -1, mask.shape[3], -1)
        return self._shared[name]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
