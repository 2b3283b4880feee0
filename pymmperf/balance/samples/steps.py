"""One pass over a rank's batches, a step at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pymmperf.balance.report import BalanceReport
from pymmperf.balance.samples.batch import Batch, Path, name_of
from pymmperf.balance.samples.options import PACK, Options
from pymmperf.balance.samples.pool import Pool, Step
from pymmperf.balance.samples.prefetch import Prefetcher
from pymmperf.balance.samples.schedule import Schedule, as_given, plan_schedule, plan_whole_batches
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.ops.rank_table.balance import turns_of

_END = object()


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
            self._iterator = iter(())  # What is left after such an error.
            self._iterator = iter(self._batches)
        batch = next(self._iterator, _END)
        return None if batch is _END else Batch(batch, self._options)


class Steps:
    def __init__(self, batches: Iterable[Any], options: Options, exchange: SizeExchange, prefetch: int) -> None:
        reader = _Reader(batches, options)
        self._read = Prefetcher(reader, prefetch) if prefetch else reader
        self._options, self._group, self._pool = options, exchange.group, Pool(self._read, options, exchange)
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
        if not self._ready and not self._is_over:
            if (step := self._pool.next_step()) is None:
                self._is_over = True
            else:
                self._balance(step)
        return self._ready.popleft() if self._ready else None

    def _balance(self, step: Step) -> None:
        ranks, owners = self._group.size(), step.loaded.ranks
        numbers = self._samples_so_far[owners] + turns_of(owners)
        self._samples_so_far += np.bincount(owners, minlength=ranks)
        given, schedule = self._plan(step)
        samples, bytes_moved = self._pool.move(step, schedule.ranks)

        before, after = given.loads(step.costs, ranks), schedule.loads(step.costs, ranks)
        report = BalanceReport.of_loads(before, after, len(owners), int((schedule.ranks != owners).sum()), bytes_moved)
        self._constants = [batch.constants for batch in step.batches] or self._constants[-1:]
        self._container = step.batches[0].container if step.batches else self._container
        mine = np.flatnonzero(schedule.ranks == self._group.rank())
        for number in range(len(after)):
            chosen = mine[schedule.micro_steps[mine] == number]
            constants = self._constants[number * len(self._constants) // len(after)]
            fields = self._container(self._pool.schema.collate([samples[index] for index in chosen], constants))
            origins = list(zip(owners[chosen].tolist(), numbers[chosen].tolist(), strict=True))
            self._ready.append(MicroBatch(fields, origins, None if number else report, number == len(after) - 1))

    def _plan(self, step: Step) -> tuple[Schedule, Schedule]:
        """Without balancing and with it."""
        _, costs, sizes, lengths, loaded = step
        size, tolerance, ranks = self._options.micro_batch_size, self._options.tolerance, self._group.size()
        if packs := [name_of(path) for path, kind in self._pool.schema.kinds.items() if kind == PACK]:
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
