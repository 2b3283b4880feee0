"""One pass over a rank's batches, a step at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymmperf.balance.report import BalanceReport
from pymmperf.balance.samples.batch import Batch, Path, Sample
from pymmperf.balance.samples.options import Options
from pymmperf.balance.samples.prefetch import Prefetcher
from pymmperf.balance.samples.schedule import as_given, plan_schedule
from pymmperf.balance.samples.schema import Schema
from pymmperf.balance.samples.transport import move_samples
from pymmperf.comm.delivery import starts_of
from pymmperf.comm.sizes import Gathered, SizeExchange

_END = object()


class MicroBatch(NamedTuple):
    fields: dict[Any, Any]
    origins: list[tuple[int, int]]
    """For each sample, its rank and its number among that rank's samples in this pass."""
    report: BalanceReport | None
    """Of the step that it begins."""
    ends_step: bool


def _read(batches: Iterator[Any], options: Options) -> Batch | None:
    batch = next(batches, _END)
    return None if batch is _END else Batch(batch, options)


class Steps:
    def __init__(self, batches: Iterator[Any], options: Options, exchange: SizeExchange, prefetch: int) -> None:
        self._options, self._exchange, self._schema = options, exchange, Schema(options)
        self._read: Callable[[], Batch | None] = partial(_read, batches, options)
        if prefetch:
            self._read = Prefetcher(self._read, prefetch)
        self._waiting: list[Batch] = []
        self._ready: deque[MicroBatch] = deque()
        self._constants: list[dict[Path, Any]] = [{}]
        self._largest_batch = 0
        self._samples_so_far = np.zeros(exchange.group.size(), dtype=np.int64)
        self._is_over = False

    def next(self) -> MicroBatch | None:
        while not self._ready and not self._is_over:
            # If one rank raises here, the batches read so far wait for the next attempt.
            gathered = self._exchange.gather_with_form(self._describe)
            gathered.agreed(lambda form: form[0], "the options of balance_samples")
            batches, self._waiting = self._waiting, []
            self._is_over = not any(values[0] for values in gathered.values)
            if any(values[1] for values in gathered.values):
                self._balance([batch for batch in batches if len(batch)], gathered)
        return self._ready.popleft() if self._ready else None

    def _describe(self) -> tuple[Any, Any]:
        """The integers are the number of batches, the largest one's size, and each sample's cost and bytes."""
        while len(self._waiting) < self._options.batches_per_step and (batch := self._read()) is not None:
            self._waiting.append(batch)
        forms = tuple(dict.fromkeys(batch.form for batch in self._waiting if len(batch)))
        tables = [np.column_stack([batch.costs.view(np.int64), batch.sizes]).ravel() for batch in self._waiting]
        header = len(self._waiting), max(map(len, self._waiting), default=0)
        return (self._options.shared(), forms), np.concatenate([header, *tables])

    def _balance(self, batches: list[Batch], gathered: Gathered) -> None:
        options, ranks, rank = self._options, self._exchange.group.size(), self._exchange.group.rank()
        held = np.array([len(values) // 2 - 1 for values in gathered.values])
        owners, firsts = np.repeat(np.arange(ranks), held), starts_of(held)
        numbers = np.arange(len(owners)) + (self._samples_so_far - firsts)[owners]
        self._samples_so_far += held
        self._schema.update(
            [(gathered.first_rank_with(i), form) for i, (_, forms) in enumerate(gathered.forms) for form in forms]
        )
        table = np.concatenate([values[2:] for values in gathered.values]).reshape(-1, 2)
        costs, sizes = table[:, 0].copy().view(np.float64), table[:, 1]
        self._largest_batch = max(self._largest_batch, *(int(values[1]) for values in gathered.values))
        batch_size = options.micro_batch_size or self._largest_batch
        schedule = plan_schedule(costs, sizes, owners, ranks, batch_size, options.tolerance)

        kinds = self._schema.kinds
        own = [batch.sample(index, kinds) for batch in batches for index in range(len(batch))]
        samples: dict[int, Sample] = dict(enumerate(own, int(firsts[rank])))
        moving, bytes_moved = np.flatnonzero(schedule.ranks != owners), 0
        if len(moving):
            leaving = [samples[index] for index in moving[owners[moving] == rank]]
            arrived, bytes_moved = move_samples(leaving, owners[moving], schedule.ranks[moving], self._exchange)
            samples.update(zip(moving[schedule.ranks[moving] == rank].tolist(), arrived, strict=True))

        before, after = (each.loads(costs, ranks) for each in (as_given(owners, batch_size), schedule))
        report = BalanceReport.of_loads(before, after, len(owners), len(moving), bytes_moved)
        self._constants = [batch.constants for batch in batches] or self._constants[-1:]
        mine = np.flatnonzero(schedule.ranks == rank)
        for step in range(len(after)):
            chosen = mine[schedule.micro_steps[mine] == step]
            constants = self._constants[step * len(self._constants) // len(after)]
            fields = self._schema.collate([samples[index] for index in chosen], constants)
            origins = list(zip(owners[chosen].tolist(), numbers[chosen].tolist(), strict=True))
            self._ready.append(MicroBatch(fields, origins, None if step else report, step == len(after) - 1))
