"""Passes over a rank's batches, a step at a time."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from pymmperf._utils.eager import profiled
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.samples.batch import Path, name_of
from pymmperf.balance.samples.options import CALL, PACK, Options
from pymmperf.balance.samples.pool import Pool, Step
from pymmperf.balance.samples.schedule import Schedule, as_given, plan_schedule, plan_whole_batches
from pymmperf.balance.samples.source import Source
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.ops.rank_table.balance import turns_of

_SAVED = (
    "constants",
    "container",
    "max_samples",
    "max_tokens",
    "samples_so_far",
    "is_unused",
    "is_over",
    "may_be_stream",
)


class MicroBatch(NamedTuple):
    fields: dict[Any, Any]
    origins: list[tuple[int, int]]
    """For each sample, its rank and its number among that rank's samples in this pass."""
    report: BalanceReport | None
    """Of the step that it begins."""
    ends_step: bool


class Steps:
    def __init__(self, source: Source, options: Options, group: dist.ProcessGroup) -> None:
        self.source, self._options, self._group = source, options, group
        self._reset()

    def _reset(self) -> None:
        self._pool = Pool(self.source, self._options, self._group)
        self._ready: deque[MicroBatch] = deque()
        self._constants: list[dict[Path, Any]] = []
        self._container: Any = dict
        self._max_samples = self._max_tokens = 0
        self._samples_so_far = [0] * self._group.size()
        self._is_unused, self._is_over, self._may_be_stream = True, False, False

    @property
    def position(self) -> str:
        """It is the same on all ranks."""
        return f"{sum(self._samples_so_far)} samples into the pass, with {len(self._ready)} micro-batches left"

    @property
    def is_over(self) -> bool:
        return self._is_over

    def begin_loop(self, has_new_order: bool = False) -> None:
        """Start afresh, unless the batches are a stream that the last loop left unfinished."""
        if (self._is_over and self.source.may_rewind) or has_new_order:
            self._restart()
        elif not self._is_unused and not isinstance(self.source.batches, Iterator):
            if self.source.has_length:
                self._restart()
            else:
                self._may_be_stream = True

    def _restart(self) -> None:
        self.source.restart()
        self._reset()

    def next(self) -> MicroBatch | None:
        if self._may_be_stream:
            self._may_be_stream = False
            with all_gather_metadata(self._group) as metadata:
                metadata.same[CALL], metadata.sizes = "beginning a loop", [self.source.iterate_again()]
            if not np.any(metadata.all_sizes):
                self.source.drop_earlier_pass()
                self._reset()
        self._is_unused = False
        if not self._ready and not self._is_over:
            with profiled("samples"):
                if (step := self._pool.next_step()) is None:
                    self._is_over = True
                else:
                    self._balance(step)
        return self._ready.popleft() if self._ready else None

    def state_dict(self) -> dict[str, Any]:
        """It holds none of this package's classes, so that they may change between releases."""
        source = self.source.state_dict()
        source["backlog"][:0] = [batch.given for batch in self._pool.waiting]
        ready = [each._asdict() | {"report": each.report and asdict(each.report)} for each in self._ready]
        own = {name: getattr(self, f"_{name}") for name in _SAVED}
        return {"source": source, "schema": self._pool.schema.state_dict(), "ready": ready, **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self._pool.schema.load_state_dict(state["schema"])
        for each in state["ready"]:
            self._ready.append(MicroBatch(**each | {"report": each["report"] and BalanceReport(**each["report"])}))
        vars(self).update({f"_{name}": state[name] for name in _SAVED})

    def _balance(self, step: Step) -> None:
        ranks, owners, schema = self._group.size(), step.loaded.ranks, self._pool.schema
        numbers = np.array(self._samples_so_far)[owners] + turns_of(owners)
        self._samples_so_far = (np.bincount(owners, minlength=ranks) + self._samples_so_far).tolist()
        given, schedule = self._plan(step)
        samples, bytes_moved = self._pool.move(step, schedule.ranks)

        before, after = given.loads(step.costs, ranks), schedule.loads(step.costs, ranks)
        report = BalanceReport.of_loads(before, after, len(owners), int((schedule.ranks != owners).sum()), bytes_moved)
        self._constants = [batch.constants for batch in step.batches] or self._constants[-1:] or [schema.constants]
        self._container = step.batches[0].container if step.batches else self._container
        # Qwen's models match grids with the unmasked placeholders in order, so masked ones must come last.
        mine = np.flatnonzero(schedule.ranks == self._group.rank())
        mine = mine[np.lexsort((step.has_masked_media[mine], schedule.micro_steps[mine]))]
        firsts = np.searchsorted(schedule.micro_steps[mine], np.arange(1, len(after)))
        for number, chosen in enumerate(np.split(mine, firsts)):
            constants = self._constants[number * len(self._constants) // len(after)]
            fields = self._container(schema.collate([samples.pop(index) for index in chosen.tolist()], constants))
            origins = list(zip(owners[chosen].tolist(), numbers[chosen].tolist(), strict=True))
            self._ready.append(MicroBatch(fields, origins, None if number else report, number == len(after) - 1))

    def _plan(self, step: Step) -> tuple[Schedule, Schedule]:
        """Return the schedules without balancing and with it."""
        costs, sizes, lengths, loaded = step.costs, step.sizes, step.lengths, step.loaded
        size, tolerance, ranks = self._options.micro_batch_size, self._options.tolerance, self._group.size()
        if bounds := [name_of(path) for path, kind in self._pool.schema.kinds.items() if kind == PACK]:
            if size not in (None, 1):
                raise ValueError(f"{bounds[0]} describes a packed batch, so micro_batch_size must be 1, got {size}")
            size = 1
        steps = int(loaded.micro_steps.max()) + 1 if self._options.keep_count else 1
        if size is not None:
            return as_given(loaded.ranks, size), plan_schedule(
                costs, sizes, loaded.ranks, ranks, size, tolerance, steps
            )
        self._max_samples = max(self._max_samples, loaded.max_tokens(np.ones_like(lengths)))
        self._max_tokens = max(self._max_tokens, loaded.max_tokens(lengths))
        packs = self._options.pack
        schedule = plan_schedule(costs, sizes, loaded.ranks, ranks, self._max_samples, tolerance, steps, packs)
        # Batches made to a token budget hold many short samples or few long ones. Many long ones would not fit.
        if (
            schedule.loads(lengths.astype(np.float64), ranks).max() if packs else schedule.max_tokens(lengths)
        ) > self._max_tokens:
            schedule = plan_whole_batches(loaded, costs, sizes, ranks, tolerance, steps)
        return loaded, schedule
