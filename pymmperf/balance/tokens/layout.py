"""`TokenLayout`: from every rank's documents to the exchanges that even out a decoder's work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.balance.tokens.prefixes import Prefixes, length_of_equal_work, part_of, paths_of
from pymmperf.balance.tokens.report import TokenReport
from pymmperf.context_parallel.documents import Documents
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.transfers import Transfers
from pymmperf.ops.checks import IntArray
from pymmperf.ops.lengths import positions_of, starts_of
from pymmperf.ops.rank_table import TokenPlan, plan_tokens
from pymmperf.ops.segments import take_segments
from pymmperf.ops.segments.copy import copy_segments

DUMMY_TOKENS = 2
"""A rank with no tokens runs this many, since DDP and FSDP2 wait for every layer. One would make layers recompile."""
_NO_BLOCKS = np.zeros((0, 2), dtype=np.int64)


class DecoderCost(NamedTuple):
    """The arguments of `plan_tokens` that describe a decoder."""

    linear: int
    quadratic: int
    move_cost: int = 0
    key_cost: int = 0
    window: int | None = None
    can_cut: bool = True

    def of_lengths(self, lengths: IntArray) -> np.ndarray:
        tokens = lengths.astype(np.float64)
        keys = np.minimum(tokens, self.window or np.inf)
        return self.linear * tokens + self.quadratic * keys * (tokens - keys / 2)


class RankBatch(NamedTuple):
    """What the other ranks need to know of one rank's batch."""

    node: int
    rows: int
    row_length: int
    lengths: IntArray
    """[documents]: the tokens that each has to compute, and never 0."""
    blocks: IntArray = _NO_BLOCKS
    """[blocks, 2]: the start and the stop, among those tokens, of each run that may attend both ways."""
    shared: IntArray = _NO_BLOCKS[:, 0]
    """[documents], or empty for none: the tokens before those, which each takes from the document before it."""
    skipped: int = 0
    """The real tokens that are not computed, because an equal beginning is."""

    @classmethod
    def of(cls, documents: Documents, node: int = 0, blocks: IntArray = _NO_BLOCKS) -> "RankBatch":
        """`blocks` count the padding too, as the bounds of `documents` do."""
        real, (rows, row_length) = np.flatnonzero(documents.is_real), documents.is_real.shape
        lengths = np.diff(np.searchsorted(real, documents.bounds))
        return cls(node, rows, row_length, lengths[lengths > 0], np.searchsorted(real, blocks))

    @classmethod
    def from_sizes(cls, sizes: IntArray) -> "RankBatch":
        node, rows, row_length, skipped, count = sizes[:5].tolist()
        lengths, shared, blocks = np.split(sizes[5:], [count, 2 * count if skipped else count])
        return cls(node, rows, row_length, lengths, blocks.reshape(-1, 2), shared, skipped)

    def as_sizes(self) -> IntArray:
        head = [*self[:3], self.skipped, len(self.lengths)]
        return np.concatenate([head, self.lengths, self.shared, self.blocks.ravel()])

    def sharing(self, prefixes: Prefixes) -> "RankBatch":
        branches = prefixes.lengths - prefixes.shared
        return self._replace(
            lengths=branches[branches > 0],
            blocks=prefixes.computed_blocks(self.blocks),
            shared=prefixes.shared[branches > 0],
            skipped=int(prefixes.shared.sum()),
        )


class KeyExchange(NamedTuple):
    """Gives each later piece all the keys that it attends to, its own included."""

    plan: ExchangePlan
    lengths: IntArray
    """The rows of every item of `plan`."""
    run_starts: IntArray
    run_lengths: IntArray
    """The runs of the result that are the keys of this rank's later pieces. Only a shared prefix gives one several."""
    key_lengths: IntArray
    """For each such piece."""
    keys_ahead: IntArray
    """How many of those keys follow the piece, which they do if it ends inside a block that attends both ways."""


class TokenLayout:
    """Where each token of a call runs. All ranks of `group` build it from the same `batches`, with no collective.

    A rank's packed sequence holds first the pieces that begin a document, longest first, and then the later pieces.
    A first piece that ends inside a block needs other ranks' keys, so it counts as a later one. So does a branch, which
    follows a beginning that it shares with another document.

    Args:
        batches: one for each rank.
        is_real: [rows, tokens], for this rank's batch.
        prefixes: those with which this rank's batch was made.
    """

    def __init__(
        self,
        batches: Sequence[RankBatch],
        is_real: np.ndarray,
        cost: DecoderCost,
        group: dist.ProcessGroup,
        prefixes: Prefixes | None = None,
    ) -> None:
        self._batches, self._cost, self._group, self._shape = batches, cost, group, is_real.shape
        lengths = np.concatenate([batch.lengths for batch in batches])
        owners = np.repeat(np.arange(len(batches)), [len(batch.lengths) for batch in batches])
        nodes = np.unique([batch.node for batch in batches], return_inverse=True)[1]
        self.prefixes, self._paths = prefixes, None
        if any(batch.skipped for batch in batches):
            shared = np.concatenate([batch.shared if batch.skipped else 0 * batch.lengths for batch in batches])
            plan, self._paths = _plan_trees(lengths, shared, owners, nodes, cost), paths_of(lengths, shared)
        else:
            plan = plan_tokens(lengths, owners, len(batches), nodes=nodes, **cost._asdict())
        self._plan = plan
        self.lengths = plan.stops - plan.starts
        has_block, self._behind, self._ahead = _block_overlaps(batches, self.lengths)
        is_later = self._is_later = (plan.starts > 0) | (self._ahead > 0)
        self.exchange = ExchangePlan(owners[plan.documents], plan.ranks, group, order=[-self.lengths, is_later])
        self._key_exchanges: dict[int | None, KeyExchange] = {}

        self.cuts = len(plan.documents) - len(lengths)
        self.tokens_moved = int(self.lengths[owners[plan.documents] != plan.ranks].sum())
        own = self.exchange.received
        self.tokens = int(self.lengths[own].sum())
        """The real tokens that this rank runs."""
        self.first_lengths = self.lengths[own[~is_later[own]]] if len(own) else np.array([DUMMY_TOKENS])
        """The pieces that attend only to themselves."""
        self.later_lengths = self.lengths[own[is_later[own]]]
        self.needs_keys = bool(is_later.any() if self.tokens_moved else len(self.later_lengths))
        """Whether this rank takes part in `key_exchange`. If no token has moved, that makes no collective."""
        self.has_block = has_block[own] if len(own) else np.array([False])
        """For each first piece and then each later one, whether some of its tokens may attend both ways."""
        self.longest_block = max(int(np.diff(batch.blocks).max(initial=0)) for batch in batches)
        is_plain = prefixes is None and bool(is_real.all()) and len(own) == len(is_real)
        self.is_stock = is_plain and not self.tokens_moved
        """Whether no rank exchanges anything, and each of this rank's rows is one document with no padding."""

        edges = np.flatnonzero(np.diff(is_real.ravel(), prepend=False, append=False))
        run_starts, run_lengths = edges[::2], edges[1::2] - edges[::2]
        self._real_runs = torch.from_numpy(np.stack([run_starts, starts_of(run_lengths), run_lengths], axis=1))
        self._own_tokens = int(run_lengths.sum())

    def dispatch(self, tensors: Sequence[Tensor], relative_positions: int | None = None) -> list[Tensor]:
        """From the owner's [rows, tokens, ...] to this rank's [1, packed, ...], in at most one all-to-all.

        Args:
            relative_positions: the index of a tensor of positions. If any beginnings are shared, every document's
                positions are shifted to start at 0, since padding on the left may have shifted them apart.
        """
        real = [self._copy_runs(x, self._real_runs, 2, [self._own_tokens]) for x in tensors]
        if self.prefixes is not None:
            whole, runs = real, self.prefixes.branches()
            real = [take_segments(x, *runs) for x in whole]
            if (index := relative_positions) is not None:
                firsts = torch.from_numpy(self.prefixes.beginnings()).to(whole[index].device, non_blocking=True)
                real[index] = real[index] - whole[index][firsts]
        packed = self.exchange.dispatch(real, [self.lengths] * len(real))
        if not self.tokens:
            packed = [torch.cat([x, x.new_zeros(DUMMY_TOKENS, *x.shape[1:])]) for x in packed]
        return [x[None] for x in packed]

    def combine(self, tensors: Sequence[Tensor], fill: float = 0) -> list[Tensor]:
        """From [packed, ...] back to the owner's [rows, tokens, ...], with `fill` for padding."""
        packed = tensors if self.tokens else [x[:0] for x in tensors]
        real = self.exchange.combine(packed, [self.lengths] * len(packed))
        if self.prefixes is not None:
            runs = self.prefixes.expansion()
            real = [take_segments(x, *runs) for x in real]
        return [self._copy_runs(x, self._real_runs[:, [1, 0, 2]], 1, list(self._shape), fill) for x in real]

    @staticmethod
    def _copy_runs(x: Tensor, table: Tensor, span: int, shape: list[int], fill: float = 0) -> Tensor:
        return copy_segments(x, table, 0, span, shape, fill, 1.0, False, requested_backend())

    def key_exchange(self, window: int | None) -> KeyExchange:
        """For a layer in which a token attends to at most `window` keys. Only a call that `needs_keys` uses it."""
        if window not in self._key_exchanges:
            self._key_exchanges[window] = self._plan_keys(window)
        return self._key_exchanges[window]

    def _plan_keys(self, window: int | None) -> KeyExchange:
        # Tokens are numbered through all documents. An item runs from one place at which a piece or its keys begin
        # to the next, so it lies on one rank, and another rank needs all of it or none.
        plan, own = self._plan, self.exchange.received
        begins = starts_of(self.lengths)
        ends = begins + self.lengths
        behind = plan.starts if window is None else np.maximum(np.minimum(plan.starts, window - 1), self._behind)
        later = np.flatnonzero(self._is_later)
        readers, key_begins, key_ends = later, (begins - behind)[later], (ends + self._ahead)[later]
        if self._paths is not None:
            spans = np.column_stack([plan.documents, plan.starts - behind, plan.stops + self._ahead]).tolist()
            runs = [
                (piece, *run) for piece in later for run in part_of(self._paths[spans[piece][0]], *spans[piece][1:])
            ]
            readers, key_begins, key_ends = np.array(runs, dtype=np.int64).reshape(-1, 3).T
        edges = np.union1d(np.append(begins, key_begins), np.append(ends, key_ends))
        lengths, holders = np.diff(edges), plan.ranks[np.searchsorted(begins, edges[:-1], side="right") - 1]

        def items_between(starts: IntArray, stops: IntArray) -> tuple[IntArray, IntArray]:
            firsts = np.searchsorted(edges, starts)
            counts = np.searchsorted(edges, stops) - firsts
            return np.arange(counts.sum()) + np.repeat(firsts - starts_of(counts), counts), counts

        needed, counts = items_between(key_begins, key_ends)
        # Two pieces of a document on one rank share the keys that precede both.
        targets, items = np.divmod(
            np.unique(np.repeat(plan.ranks[readers], counts) * len(lengths) + needed), len(lengths)
        )
        held, wanted = items_between(begins[own], ends[own])[0], items[targets == self._group.rank()]
        transfers = Transfers(items, holders[items], targets, held, wanted, self._group)
        own = own[self._is_later[own]]
        read = np.flatnonzero(plan.ranks[readers] == self._group.rank())
        read = read[np.argsort(positions_of(readers[read], own), kind="stable")]
        run_starts = starts_of(lengths[wanted])[positions_of(np.searchsorted(edges, key_begins[read]), wanted)]
        key_lengths = (behind + self.lengths + self._ahead)[own]
        exchange = ExchangePlan.from_transfers(len(lengths), transfers)
        return KeyExchange(exchange, lengths, run_starts, (key_ends - key_begins)[read], key_lengths, self._ahead[own])

    def report(self) -> TokenReport:
        """The bytes are those of the exchanges so far."""
        rows, row_lengths = np.array([(batch.rows, batch.row_length) for batch in self._batches]).T
        tokens = np.array([batch.lengths.sum() + batch.skipped for batch in self._batches])
        loads, padding = self._plan.loads_after, rows * row_lengths - tokens
        spared = padding + [batch.skipped for batch in self._batches]
        is_packed = rows < [len(batch.lengths) for batch in self._batches]
        before = np.where(
            is_packed, self._plan.loads_before + spared * self._cost.linear, rows * self._cost.of_lengths(row_lengths)
        )
        return TokenReport(
            calls=1,
            items=int(tokens.sum()),
            items_moved=self.tokens_moved,
            bytes_moved=self.exchange.bytes_moved + sum(keys.plan.bytes_moved for keys in self._key_exchanges.values()),
            mean_load=float(loads.mean()),
            busiest_before=float(before.max()),
            busiest_after=float(loads.max()),
            padding_dropped=int(padding.sum()),
            cuts=self.cuts,
        )


def _plan_trees(lengths: IntArray, shared: IntArray, owners: IntArray, nodes: IntArray, cost: DecoderCost) -> TokenPlan:
    """Plan each tree as one document of equal work, so that its branches stay together unless a cut pays.

    In the result, each piece lies in one branch, and counts its tokens from the beginning of the whole document.
    """
    roots, begins = np.flatnonzero(shared == 0), starts_of(lengths)
    works = cost.of_lengths(shared + lengths) - cost.of_lengths(shared)
    totals, done = np.add.reduceat(works, roots), np.cumsum(works) - works
    equal_lengths = length_of_equal_work(cost.of_lengths, totals, np.add.reduceat(lengths, roots)).clip(min=1)
    plan = plan_tokens(equal_lengths, owners[roots], len(nodes), nodes=nodes, **cost._asdict())

    # A cut goes to the token before which the tree has done the same share of its work.
    trees, lasts = plan.documents, np.append(roots[1:], len(lengths)) - 1
    reached = done[roots][trees] + totals[trees] * cost.of_lengths(plan.starts) / cost.of_lengths(equal_lengths)[trees]
    branch = (np.searchsorted(done, reached, side="right") - 1).clip(roots[trees], lasts[trees])
    target = reached - done[branch] + cost.of_lengths(shared[branch])
    depth = length_of_equal_work(cost.of_lengths, target, (shared + lengths)[branch])
    cuts = np.where(plan.starts > 0, begins[branch] + (depth - shared[branch]).clip(min=0), begins[roots][trees])
    edges = np.unique(np.concatenate([begins, cuts, [lengths.sum()]]))
    documents = np.searchsorted(begins, edges[:-1], side="right") - 1
    starts = edges[:-1] - (begins - shared)[documents]
    ranks = plan.ranks[np.searchsorted(cuts, edges[:-1], side="right") - 1]
    return plan._replace(documents=documents, starts=starts, stops=starts + np.diff(edges), ranks=ranks)


def _block_overlaps(batches: Sequence[RankBatch], lengths: IntArray) -> tuple[np.ndarray, IntArray, IntArray]:
    """For each piece: whether it overlaps a block, and how far such blocks stick out before it and after it."""
    offsets = starts_of(np.array([batch.lengths.sum() for batch in batches]))
    starts, stops = np.concatenate([batch.blocks + offset for batch, offset in zip(batches, offsets, strict=True)]).T
    begins, ends = starts_of(lengths), np.cumsum(lengths)
    first, beyond = np.searchsorted(stops, begins, side="right"), np.searchsorted(starts, ends)
    behind = begins - np.append(starts, lengths.sum())[first]
    return beyond > first, np.maximum(behind, 0), np.maximum(np.append(0, stops)[beyond] - ends, 0)
