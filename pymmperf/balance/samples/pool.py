"""Pooling every rank's batches of one step, and moving the samples where a plan wants them."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.balance.costs import FloatArray
from pymmperf.balance.samples.batch import Batch, BatchMeta, Path, Sample, name_of
from pymmperf.balance.samples.options import CALL, Options, assert_same_options
from pymmperf.balance.samples.schedule import Schedule
from pymmperf.balance.samples.schema import Schema
from pymmperf.balance.samples.serialization import dumps
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.ops.checks import IntArray

_COLUMNS = 5


class Step(NamedTuple):
    """The arrays have an entry for every sample of every rank."""

    batches: list[Batch]
    """This rank's."""
    costs: FloatArray
    sizes: IntArray
    lengths: IntArray
    has_masked_media: IntArray
    loaded: Schedule
    """Each sample's batch and rank, as it was loaded."""


class _RankInfo(NamedTuple):
    options: dict[str, str]
    metas: tuple[BatchMeta, ...]
    new_sample_shapes: dict[Path, tuple[int, ...]]


class Pool:
    def __init__(
        self, read: Callable[[], Batch | None], options: Options, group: dist.ProcessGroup, **same: Any
    ) -> None:
        """The ranks also compare the caller's options in `same`."""
        self._read, self._options, self._group, self.schema = read, options, group, Schema(options)
        self._described_options = options.describe() | {name: str(value) for name, value in same.items()}
        self.waiting: list[Batch] = []
        """If one rank raises, the batches read so far wait for the next attempt."""

    def next_step(self) -> Step | None:
        """Return None once no rank has a batch."""
        while True:
            with all_gather_metadata(self._group) as metadata:
                while len(self.waiting) < self._options.batches_per_step and (batch := self._read()) is not None:
                    self.waiting.append(batch)
                batches = [batch for batch in self.waiting if len(batch)]
                metadata.same[CALL], metadata.info = "reading a step", self._info(batches)
                metadata.sizes = np.concatenate([[len(self.waiting)], *map(_table, batches, range(len(batches)))])
            assert_same_options(metadata, lambda info: info.options)
            self.waiting = []
            if not any(values[0] for values in metadata.all_sizes):
                return None
            if any(held := [len(values) // _COLUMNS for values in metadata.all_sizes]):
                break
        infos = enumerate(metadata.infos)
        self.schema.update([(metadata.first_rank_with(index), meta) for index, info in infos for meta in info.metas])
        for info in metadata.infos:
            self.schema.sample_shapes.update(info.new_sample_shapes)
        table = np.concatenate([values[1:] for values in metadata.all_sizes]).reshape(-1, _COLUMNS)
        costs, sizes, lengths, has_masked_media, numbers = table.T
        loaded = Schedule(numbers, np.repeat(np.arange(len(held)), held))
        return Step(batches, costs.copy().view(np.float64), sizes, lengths, has_masked_media, loaded)

    def _info(self, batches: list[Batch]) -> _RankInfo:
        shapes = {path: shape for batch in batches for path, shape in batch.sample_shapes().items()}
        new_shapes = {path: shape for path, shape in shapes.items() if path not in self.schema.sample_shapes}
        return _RankInfo(self._described_options, tuple(dict.fromkeys(batch.meta for batch in batches)), new_shapes)

    def move(self, step: Step, destinations: IntArray) -> tuple[dict[int, Sample], int]:
        """Return the samples that this rank then has, by their index in the step, and the bytes that all ranks sent."""
        owners, kinds = step.loaded.ranks, self.schema.kinds
        own = [batch.sample(index, kinds) for batch in step.batches for index in range(len(batch))]
        samples = dict(zip(np.flatnonzero(owners == self._group.rank()).tolist(), own, strict=True))
        if len(moving := np.flatnonzero(destinations != owners)) == 0:
            return samples, 0
        plan, dtypes = ExchangePlan(owners[moving], destinations[moving], self._group), self.schema.dtypes

        # An item of the plan is a sample: its pickled shapes and objects, and each of its tensors, flattened.
        with all_gather_metadata(self._group) as metadata:
            leaving = [_flatten(samples.pop(index), dtypes) for index in moving[plan.owned].tolist()]
            empty = [torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.uint8, *dtypes.values())]
            tensors = [torch.cat(parts) for parts in zip(empty, *leaving, strict=True)]
            metadata.sizes = [len(part) for parts in leaving for part in parts]
        lengths = np.concatenate(metadata.all_sizes).reshape(len(moving), -1).T
        arrived = plan.dispatch(tensors, list(lengths))
        by_field = [x.split(own.tolist()) for x, own in zip(arrived, lengths[:, plan.received], strict=True)]
        for index, header, *parts in zip(moving[plan.received].tolist(), *by_field, strict=True):
            samples[index] = _unflatten(header, dict(zip(dtypes, parts, strict=True)))
        return samples, plan.bytes_moved


def _table(batch: Batch, number: int) -> IntArray:
    columns = batch.costs.view(np.int64), batch.sizes, batch.lengths, batch.has_masked_media, [number] * len(batch)
    return np.column_stack(columns).ravel()


def _flatten(sample: Sample, dtypes: dict[Path, torch.dtype]) -> list[Tensor]:
    shapes, objects = {path: tuple(sample[path].shape) for path in dtypes if path in sample}, {}
    for path in (path for path in sample if path not in dtypes):
        try:
            objects[path] = dumps(sample[path])
        except Exception as error:
            raise TypeError(f"{name_of(path)} cannot be sent to another rank: {error}") from error
    header = torch.frombuffer(bytearray(pickle.dumps((shapes, objects))), dtype=torch.uint8)
    return [header, *(sample.get(path, header[:0]).to("cpu", dtype).reshape(-1) for path, dtype in dtypes.items())]


def _unflatten(header: Tensor, parts: dict[Path, Tensor]) -> Sample:
    shapes, objects = pickle.loads(header.numpy().tobytes())
    sample: dict[Path, Any] = {path: pickle.loads(pickled) for path, pickled in objects.items()}
    return sample | {path: parts[path].view(shape) for path, shape in shapes.items()}
