"""Pooling every rank's batches of one step, and moving the samples where a plan wants them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pymmperf.balance.costs import FloatArray
from pymmperf.balance.samples.batch import Batch, Sample
from pymmperf.balance.samples.options import Options
from pymmperf.balance.samples.schedule import Schedule
from pymmperf.balance.samples.schema import Schema
from pymmperf.balance.samples.transport import move_samples
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.ops.checks import IntArray

_COLUMNS = 4


class Step(NamedTuple):
    """The arrays have an entry for every sample of every rank."""

    batches: list[Batch]
    """This rank's."""
    costs: FloatArray
    sizes: IntArray
    lengths: IntArray
    loaded: Schedule
    """Each sample's batch and rank, as it was loaded."""


class Pool:
    def __init__(self, read: Callable[[], Batch | None], options: Options, exchange: SizeExchange) -> None:
        self._read, self._options, self._exchange, self.schema = read, options, exchange, Schema(options)
        self._waiting: list[Batch] = []

    def next_step(self) -> Step | None:
        """None once no rank has a batch. If one rank raises, the batches read so far wait for the next attempt."""
        while True:
            gathered = self._exchange.gather_with_form(self._describe)
            gathered.agreed(lambda form: form[0], "the options of balance_samples")
            batches, self._waiting = [batch for batch in self._waiting if len(batch)], []
            if not any(values[0] for values in gathered.values):
                return None
            if any(held := [len(values) // _COLUMNS for values in gathered.values]):
                break
        by_form = enumerate(gathered.forms)
        self.schema.update([(gathered.first_rank_with(i), form) for i, (_, forms, _) in by_form for form in forms])
        for _, _, shapes in gathered.forms:
            self.schema.sample_shapes.update(shapes)
        costs, sizes, lengths, numbers = (
            np.concatenate([values[1:] for values in gathered.values]).reshape(-1, _COLUMNS).T
        )
        owners = np.repeat(np.arange(len(held)), held)
        return Step(batches, costs.copy().view(np.float64), sizes, lengths, Schedule(numbers, owners))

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
        new_shapes = {path: shape for path, shape in shapes.items() if path not in self.schema.sample_shapes}
        forms = tuple(dict.fromkeys(batch.form for batch in batches))
        return (self._options.shared(), forms, new_shapes), np.concatenate([[len(self._waiting)], *tables])

    def move(self, step: Step, destinations: IntArray) -> tuple[dict[int, Sample], int]:
        """The samples that this rank then has, by their index in the step, and the bytes that all ranks sent."""
        rank, owners, kinds = self._exchange.group.rank(), step.loaded.ranks, self.schema.kinds
        own = [batch.sample(index, kinds) for batch in step.batches for index in range(len(batch))]
        samples = dict(zip(np.flatnonzero(owners == rank).tolist(), own, strict=True))
        if len(moving := np.flatnonzero(destinations != owners)) == 0:
            return samples, 0
        leaving = [samples.pop(index) for index in moving[owners[moving] == rank]]
        arrived, bytes_moved = move_samples(leaving, owners[moving], destinations[moving], self._exchange)
        return samples | dict(zip(moving[destinations[moving] == rank].tolist(), arrived, strict=True)), bytes_moved
