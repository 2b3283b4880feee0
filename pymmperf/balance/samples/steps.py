"""One pass over a rank's batches, a step at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pymmperf.balance.costs import FloatArray
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.samples.batch import Batch, Path, Sample, name_of
from pymmperf.balance.samples.options import PACK, Options
from pymmperf.balance.samples.prefetch import Prefetcher
from pymmperf.balance.samples.schedule import Schedule, as_given, plan_schedule, plan_whole_batches
from pymmperf.balance.samples.schema import Schema
from pymmperf.balance.samples.transport import move_samples
from pymmperf.comm.delivery import starts_of
from pymmperf.comm.sizes import Gathered, SizeExchange
from pymmperf.ops.checks import IntArray

_END = object()
_COLUMNS = 4


class MicroBatch(NamedTuple):
    fields: dict[Any, Any]
    origins: list[tuple[int, int]]
    """For each sample, its rank and its number among that rank's samples in this pass."""
    report: BalanceReport | None
    """Of the step that it begins."""
    ends_step: bool


class _Reader:
    def __init__(self, batches: Iterable[Any], options: Options) -> None:
        self._batches, self._options = batches, options
        self._iterator: Iterator[Any] | None = None

    def __call__(self) -> Batch | None:
        if self._iterator is None:  # Only now, so that an error in starting reaches the other ranks.
            self._iterator = iter(())
            self._iterator = iter(self._batches)
        batch = next(self._iterator, _END)
        return None if batch is _END else Batch(batch, self._options)


class Steps:
    def __init__(self, batches: Iterable[Any], options: Options, exchange: SizeExchange, prefetch: int) -> None:
        self._options, self._exchange, self._schema = options, exchange, Schema(options)
        reader = _Reader(batches, options)
        self._read = Prefetcher(reader, prefetch) if prefetch else reader
        self._waiting: list[Batch] = []
        self._ready: deque[MicroBatch] = deque()
        self._constants: list[dict[Path, Any]] = [{}]
        self._container: Any = dict
        self._largest_batch = self._most_tokens = 0
        self._samples_so_far = np.zeros(exchange.group.size(), dtype=np.int64)
        self._is_over = False

    def close(self) -> None:
        if isinstance(self._read, Prefetcher):
            self._read.close()

    def next(self) -> MicroBatch | None:
        while not self._ready and not self._is_over:
            # If one rank raises here, the batches read so far wait for the next attempt.
            gathered = self._exchange.gather_with_form(self._describe)
            gathered.agreed(lambda form: form[0], "the options of balance_samples")
            batches, self._waiting = self._waiting, []
            self._is_over = not any(values[0] for values in gathered.values)
            if any(len(values) > 1 for values in gathered.values):
                self._balance([batch for batch in batches if len(batch)], gathered)
        return self._ready.popleft() if self._ready else None

    def _describe(self) -> tuple[Any, Any]:
        """The integers are the number of batches, then for each sample its cost, bytes, length and batch."""
        while len(self._waiting) < self._options.batches_per_step and (batch := self._read()) is not None:
            self._waiting.append(batch)
        batches = [batch for batch in self._waiting if len(batch)]
        tables = [
            np.column_stack([batch.costs.view(np.int64), batch.sizes, batch.lengths, [number] * len(batch)]).ravel()
            for number, batch in enumerate(batches)
        ]
        shapes = {path: shape for batch in batches for path, shape in batch.sample_shapes().items()}
        new_shapes = {path: shape for path, shape in shapes.items() if path not in self._schema.sample_shapes}
        forms = tuple(dict.fromkeys(batch.form for batch in batches))
        return (self._options.shared(), forms, new_shapes), np.concatenate([[len(self._waiting)], *tables])

    def _balance(self, batches: list[Batch], gathered: Gathered) -> None:
        ranks, rank = self._exchange.group.size(), self._exchange.group.rank()
        held = np.array([len(values) // _COLUMNS for values in gathered.values])
        owners, firsts = np.repeat(np.arange(ranks), held), starts_of(held)
        numbers = np.arange(len(owners)) + (self._samples_so_far - firsts)[owners]
        self._samples_so_far += held
        by_form = list(enumerate(gathered.forms))
        self._schema.update([(gathered.first_rank_with(i), form) for i, (_, forms, _) in by_form for form in forms])
        for _, _, shapes in gathered.forms:
            self._schema.sample_shapes.update(shapes)
        table = np.concatenate([values[1:] for values in gathered.values]).reshape(-1, _COLUMNS)
        costs = table[:, 0].copy().view(np.float64)
        given, schedule = self._plan(costs, table[:, 1], table[:, 2], Schedule(table[:, 3], owners))

        kinds = self._schema.kinds
        own = [batch.sample(index, kinds) for batch in batches for index in range(len(batch))]
        samples: dict[int, Sample] = dict(enumerate(own, int(firsts[rank])))
        moving, bytes_moved = np.flatnonzero(schedule.ranks != owners), 0
        if len(moving):
            leaving = [samples[index] for index in moving[owners[moving] == rank]]
            arrived, bytes_moved = move_samples(leaving, owners[moving], schedule.ranks[moving], self._exchange)
            samples.update(zip(moving[schedule.ranks[moving] == rank].tolist(), arrived, strict=True))

        before, after = given.loads(costs, ranks), schedule.loads(costs, ranks)
        report = BalanceReport.of_loads(before, after, len(owners), len(moving), bytes_moved)
        self._constants = [batch.constants for batch in batches] or self._constants[-1:]
        self._container = batches[0].container if batches else self._container
        mine = np.flatnonzero(schedule.ranks == rank)
        for step in range(len(after)):
            chosen = mine[schedule.micro_steps[mine] == step]
            constants = self._constants[step * len(self._constants) // len(after)]
            fields = self._container(self._schema.collate([samples[index] for index in chosen], constants))
            origins = list(zip(owners[chosen].tolist(), numbers[chosen].tolist(), strict=True))
            self._ready.append(MicroBatch(fields, origins, None if step else report, step == len(after) - 1))

    def _plan(
        self, costs: FloatArray, sizes: IntArray, lengths: IntArray, loaded: Schedule
    ) -> tuple[Schedule, Schedule]:
        """Without balancing and with it, from the batches as they were `loaded`."""
        size, tolerance, ranks = self._options.micro_batch_size, self._options.tolerance, self._exchange.group.size()
        if packs := [name_of(path) for path, kind in self._schema.kinds.items() if kind == PACK]:
            if size not in (None, 1):
                raise ValueError(f"{packs[0]} describes a packed batch, so micro_batch_size must be 1, got {size}")
            size = 1
        if size is not None:
            return as_given(loaded.ranks, size), plan_schedule(costs, sizes, loaded.ranks, ranks, size, tolerance)
        self._largest_batch = max(self._largest_batch, loaded.most_tokens(np.ones_like(lengths)))
        self._most_tokens = max(self._most_tokens, loaded.most_tokens(lengths))
        schedule = plan_schedule(costs, sizes, loaded.ranks, ranks, self._largest_batch, tolerance)
        # Batches made to a token budget hold many short samples or few long ones. Many long ones would not fit.
        if schedule.most_tokens(lengths) > self._most_tokens:
            schedule = plan_whole_batches(loaded, costs, sizes, ranks, tolerance)
        return loaded, schedule
