"""Causal attention within each document of a packed sequence, whose earlier tokens may be on other ranks.

Blocks inside a document, such as Gemma's images, may also attend both ways.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.versions import lower_right_causal_bias
from pymmperf.balance.tokens.layout import KeyExchange, TokenLayout
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments import pad_segments, take_segments, unpad_segments

Kernel = Literal["sdpa", "eager", "flash"]

# Documents share a call while its padding adds at most this share of query-key pairs, plus what a call is worth.
_MAX_WASTE, _PAIRS_PER_CALL = 0.125, 64**2
_MIN_BLOCK = 32


class Attend(Protocol):
    """transformers' convention: from [batch, heads, tokens, dim] to [batch, tokens, heads, dim].

    Without a mask it is causal. "flash" gets the bounds as keywords, and aligns queries with the last keys.
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, /, **bounds: Any) -> Tensor: ...


class _TwoWay(NamedTuple):
    """What one call's queries see beside the keys of causal attention."""

    reach: Tensor
    """[rows, queries, 2]: how many tokens behind it and ahead of it each query sees in any case."""
    keys_ahead: int
    """The keys that follow the last query."""
    place: int
    """That of the first query in the packed sequence. Layers with one window share the masks of a place."""


class DocumentAttention:
    """The attention of all layers in one call of a decoder. It plans on the host, and makes no host sync."""

    def __init__(self, layout: TokenLayout, kernel: Kernel) -> None:
        self._layout, self._kernel = layout, kernel
        self._buckets = list(bucket_by_length(layout.first_lengths))
        self._shared: dict[Any, Any] = {}
        """Masks and bounds, which are made once for all layers."""
        self.exchanges = 0
        """Of keys and values, so far."""

    def __call__(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None, reach: Tensor | None = None
    ) -> Tensor:
        """From [1, heads, packed, dim] to [1, packed, heads, dim]. In a call with cuts, it makes one all-to-all.

        Args:
            window: the most keys that a token attends to, its own included.
            reach: [packed, 2], how many tokens of its block each one sees behind it and ahead of it, whatever the
                window. It must be the same in all layers with one window. FlashAttention cannot take it.
        """
        layout = self._layout
        # Under autocast, the rotary tables leave queries and keys in fp32, and attention would round them anyway.
        query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
        if not layout.needs_keys:
            return _join(self._attend_first(attend, query, key, value, window, reach))[None]
        keys, first = layout.key_exchange(window), int(layout.first_lengths.sum())
        held = [key, value] if layout.tokens else [key[:0], value[:0]]
        arriving = keys.plan.dispatch(held, [keys.lengths] * 2, async_op=True)
        self.exchanges += 1
        query, later_query = query.split([first, len(query) - first])
        outputs = self._attend_first(attend, query, key[:first], value[:first], window, reach) if first else []
        key, value = arriving.wait()
        if len(later_query):
            outputs += self._attend_later(attend, later_query, key, value, keys, window, reach)
        else:  # These are empty, but they bring this rank into the exchange of the gradients.
            outputs += [x.reshape(0, *outputs[0].shape[1:]).to(outputs[0].dtype) for x in (key, value)]
        return _join(outputs)[None]

    def _attend_first(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None, reach: Tensor | None
    ) -> list[Tensor]:
        if self._kernel == "flash":
            lengths = self._layout.first_lengths
            return [self._attend_varlen(attend, query, key, value, lengths, lengths)]
        two_ways = iter(self._two_way_by_bucket(reach, window))

        def attend_rows(*rows: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in rows)
            return self._attend_masked(attend, q, k, v, window, next(two_ways))

        return self._by_bucket(self._buckets, attend_rows, query, key, value)

    def _two_way_by_bucket(self, reach: Tensor | None, window: int | None) -> list[_TwoWay | None]:
        if reach is None:
            return [None] * len(self._buckets)
        if (name := ("two-way", window)) not in self._shared:
            self._shared[name], piece, place = [], 0, 0
            for lengths in self._buckets:
                own, has_block = reach[place : place + lengths.sum()], self._layout.has_block[piece:][: len(lengths)]
                self._shared[name].append(_TwoWay(pad_segments(own, lengths), 0, place) if has_block.any() else None)
                piece, place = piece + len(lengths), place + len(own)
        return self._shared[name]

    @run_eagerly
    def by_document(self, causal: Callable[[Tensor], Tensor], hidden: Tensor, at_once: bool = False) -> Tensor:
        """Apply any causal function of [rows, tokens, H] to each document of [1, packed, H]. None may be cut.

        Documents that share a beginning each get their own copy of it.

        Args:
            at_once: make exactly one call, however much padding that takes.
        """
        layout, rows = self._layout, hidden.squeeze(0)

        def run(rows: Tensor, lengths: IntArray) -> Tensor:
            return _join(self._by_bucket([lengths] if at_once else list(bucket_by_length(lengths)), causal, rows))

        if not len(layout.later_lengths):
            return run(rows, layout.first_lengths)[None]
        keys = layout.key_exchange(None)
        (arrived,) = keys.plan.dispatch([rows], [keys.lengths])
        rows = torch.cat(
            [rows[: layout.first_lengths.sum()], take_segments(arrived, keys.run_starts, keys.run_lengths)]
        )
        lengths = np.append(layout.first_lengths, keys.key_lengths)
        order, own = np.argsort(-lengths, kind="stable"), np.append(layout.first_lengths, layout.later_lengths)
        results = run(take_segments(rows, starts_of(lengths)[order], lengths[order]), lengths[order])
        return take_segments(results, np.cumsum(lengths[order])[np.argsort(order)] - own, own)[None]

    @staticmethod
    def _by_bucket(buckets: list[IntArray], causal: Callable[..., Tensor], *packed: Tensor) -> list[Tensor]:
        """Padding on the right needs no mask, since no real token sees later ones."""
        sizes, outputs = [int(lengths.sum()) for lengths in buckets], []
        parts = (x.split(sizes) if len(sizes) > 1 else [x] for x in packed)
        for lengths, *inputs in zip(buckets, *parts, strict=True):
            if lengths[0] == lengths[-1]:
                outputs.append(causal(*(x.unflatten(0, (len(lengths), -1)) for x in inputs)).flatten(0, 1))
            else:
                outputs.append(unpad_segments(causal(*(pad_segments(x, lengths) for x in inputs)), lengths))
        return outputs

    def _attend_later(
        self,
        attend: Attend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        keys: KeyExchange,
        window: int | None,
        reach: Tensor | None,
    ) -> list[Tensor]:
        lengths, outputs = self._layout.later_lengths, []
        runs = keys.run_starts, keys.run_lengths
        if self._kernel == "flash":
            if len(keys.run_starts) > 1:
                key, value = (take_segments(x, *runs) for x in (key, value))
            return [self._attend_varlen(attend, query, key, value, lengths, keys.key_lengths)]
        parts: list[Sequence[Tensor]]
        if len(keys.run_starts) > len(lengths):
            parts = [take_segments(x, *runs).split(keys.key_lengths.tolist()) for x in (key, value)]
        else:
            parts = [[x.narrow(0, *run) for run in np.column_stack(runs).tolist()] for x in (key, value)]
        pieces = zip(query.split(lengths.tolist()), *parts, strict=True)
        place = int(self._layout.first_lengths.sum())
        for index, (piece, key, value) in enumerate(pieces):
            two_way = None
            if reach is not None and self._layout.has_block[len(self._layout.first_lengths) + index]:
                two_way = _TwoWay(reach[None, place : place + len(piece)], int(keys.keys_ahead[index]), place)
            place += len(piece)
            q, k, v = (x.transpose(0, 1) for x in (piece, key, value))
            # Each group of heads becomes a row of the batch. transformers would copy the keys for every head.
            q = q.unflatten(0, (len(k), -1))
            k, v = (x[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
            outputs.append(self._attend_masked(attend, q, k, v, window, two_way).transpose(0, 1).flatten(1, 2))
        return outputs

    def _attend_masked(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, window: int | None, two_way: _TwoWay | None
    ) -> Tensor:
        """The queries are the last of the keys, but for any that `two_way` puts ahead of them.

        A mask saves no work, so a long run of queries goes window by window.
        """
        queries, keys = query.shape[2], key.shape[2]
        if window is None or queries <= 2 * (block := max(window, _MIN_BLOCK)):
            if two_way is None:
                return attend(query, key, value, self._mask(queries, keys, window, value))
            return attend(query, key, value, self._two_way_mask(two_way, keys, window, value))
        ahead, margin = (0, 0) if two_way is None else (two_way.keys_ahead, self._layout.longest_block - 1)
        outputs, first = [], keys - ahead - queries
        for start, part in zip(range(0, queries, block), query.split(block, dim=2), strict=True):
            stop = start + part.shape[2]
            seen = slice(max(first + start - max(window - 1, margin), 0), min(first + stop + margin, keys))
            own = two_way and _TwoWay(two_way.reach[:, start:stop], seen.stop - first - stop, two_way.place + start)
            outputs.append(self._attend_masked(attend, part, key[:, :, seen], value[:, :, seen], window, own))
        return torch.cat(outputs, dim=1)

    def _attend_varlen(
        self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, queries: IntArray, keys: IntArray
    ) -> Tensor:
        if (name := (queries.tobytes(), keys.tobytes(), query.device)) not in self._shared:
            device = "cpu" if query.device.type == "npu" else query.device  # The NPU's call reads them on the host.
            self._shared[name] = {}
            for suffix, lengths in (("q", queries), ("k", keys)):
                bounds = torch.from_numpy(np.append(0, lengths.cumsum()).astype(np.int32)).to(device, non_blocking=True)
                self._shared[name] |= {f"cu_seq_lens_{suffix}": bounds, f"max_length_{suffix}": int(lengths.max())}
        q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
        return attend(q, k, v, None, **self._shared[name]).squeeze(0)

    def _mask(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor | None:
        """Return the additive mask for queries that are the last of the keys, or None if SDPA needs none."""
        window = None if window is None or window >= keys else window
        if self._kernel == "sdpa" and window is None and queries == keys:
            return None
        if (name := (queries, keys, window, like.dtype, like.device)) not in self._shared:
            if self._kernel == "sdpa" and window is None and like.is_cuda:
                self._shared[name] = lower_right_causal_bias(queries, keys)
            else:
                hidden = like.new_full((queries, keys), torch.finfo(like.dtype).min)
                mask = hidden.triu(keys - queries + 1)
                mask = (mask if window is None else mask + hidden.tril(keys - queries - window))[None, None]
                # On an NPU, transformers would make a boolean copy in every layer.
                self._shared[name] = mask == 0 if self._kernel == "sdpa" and like.device.type == "npu" else mask
        return self._shared[name]

    def _two_way_mask(self, two_way: _TwoWay, keys: int, window: int | None, like: Tensor) -> Tensor:
        """[rows, 1, queries, keys]. Each query sees one run of keys."""
        if (name := ("two-way", two_way.place, window, like.dtype, like.device)) not in self._shared:
            behind, ahead = two_way.reach.to(like.device)[:, None].split(1, dim=-1)
            columns = torch.arange(keys, device=like.device)
            own = columns[: keys - two_way.keys_ahead][-behind.shape[2] :, None]
            mask = (columns <= own + ahead) & (columns >= own - behind.clamp(min=(window or keys) - 1))
            if self._kernel != "sdpa" or like.device.type != "npu":  # SDPA would make this copy in every layer.
                mask = like.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(like.dtype).min)
            self._shared[name] = mask
        return self._shared[name]


def bucket_by_length(lengths: IntArray) -> Iterator[IntArray]:
    """Split lengths, longest first, into runs that can be padded to one length at little cost."""
    while len(lengths):
        pairs = np.cumsum(lengths.astype(np.float64) ** 2)
        padded = pairs[0] * np.arange(1, len(lengths) + 1)
        count = int(np.argmax(np.append(padded > (1 + _MAX_WASTE) * pairs + _PAIRS_PER_CALL, True)))
        yield lengths[:count]
        lengths = lengths[count:]


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
