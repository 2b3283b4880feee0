"""Reading one batch: what its fields may be, and the samples in it. Nothing here communicates."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.costs import CostModel, costs_of
from pymmperf.balance.rows import Rows, read_sizes
from pymmperf.balance.samples.media import Media, items_per_sample
from pymmperf.balance.samples.options import BATCH, IDS, LABELS, MASK, MEDIA, POSITION, SAMPLE, TEXT, TOKEN, Options
from pymmperf.comm.delivery import row_bytes
from pymmperf.comm.forms import TensorForm
from pymmperf.ops.checks import IntArray, check_tensor

Path = tuple[Any, ...]
Sample = dict[Path, Any]
"""Without its padding. Tensors have lost the dim of the samples; media fields keep that of their items."""


class Reading(NamedTuple):
    """One way to take a field."""

    kind: str
    container: str
    """"tensor", "array", "list", "tuple" or "objects", which is an array that no tensor can hold."""
    form: TensorForm | None = None

    def __str__(self) -> str:
        return f"per {self.kind}, {self.form or f'a {self.container}'}"


class BatchForm(NamedTuple):
    fields: tuple[tuple[Path, tuple[Reading, ...]], ...]
    """Each field's possible readings, the likeliest first."""
    padded_sides: tuple[str, ...]
    padding: tuple[tuple[str, int], ...]
    """The values that pad the ids and labels, if the batch shows them."""


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _flatten(batch: Mapping[Any, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in batch.items():
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def _as_tensor_or_list(value: Any) -> tuple[Any, str]:
    if isinstance(value, np.ndarray) and value.ndim > 0:
        return (torch.from_numpy(value.copy()), "array") if value.dtype.kind in "biufc" else (list(value), "objects")
    if isinstance(value, (list, tuple)):
        return value, "list" if isinstance(value, list) else "tuple"
    return value, "tensor" if isinstance(value, Tensor) and value.dim() > 0 else ""


class Batch:
    def __init__(self, given: Any, options: Options) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"a batch must be a dict, got a {type(given).__name__}")
        self._options = options
        self._values: dict[Path, Any] = {}
        self._containers: dict[Path, str] = {}
        self.constants: dict[Path, Any] = {}
        for path, value in _flatten(given):
            converted, container = _as_tensor_or_list(value)
            if not container or options.fields.get(name_of(path)) == BATCH:
                self.constants[path] = value
                continue
            if isinstance(converted, Tensor):
                check_tensor(name_of(path), converted)
                if converted.requires_grad:
                    raise ValueError(f"{name_of(path)} requires a gradient, which a sample that moves would lose")
            self._values[path], self._containers[path] = converted, container
        named = {name_of(path): value for path, value in self._values.items()}

        self._ids = named.get(IDS)
        if not isinstance(self._ids, Tensor) or self._ids.dim() < 2:
            found = list(self._ids.shape) if isinstance(self._ids, Tensor) else type(given.get(IDS)).__name__
            raise ValueError(f"a batch needs {IDS}, a tensor [samples, tokens], got {found}; it has {list(given)}")
        self._starts, self._stops, sides, padding = self._find_padding(self._ids, named)
        self.costs = costs_of(options.costs.get(TEXT, CostModel()), self._stops - self._starts)
        self.sizes = (self._stops - self._starts) * 24
        """Roughly each sample's bytes."""
        self._media_cuts: dict[Path, tuple[int, IntArray]] = {}
        readings: dict[Path, tuple[Reading, ...]] = {}
        for name, media in options.media.items():
            readings |= self._read_media(name, media, self._ids, named)
        readings = {path: readings[path] if path in readings else self._readings(path) for path in self._values}
        self.form = BatchForm(tuple((path, found) for path, found in readings.items() if found), sides, padding)

    def __len__(self) -> int:
        return len(self._starts)

    @staticmethod
    def _find_padding(
        ids: Tensor, named: dict[str, Any]
    ) -> tuple[IntArray, IntArray, tuple[str, ...], tuple[tuple[str, int], ...]]:
        (samples, tokens), mask = ids.shape[:2], named.get(MASK)
        if samples and not tokens:
            raise ValueError(f"{IDS} has shape {list(ids.shape)}, but a sample needs at least one token")
        if mask is None or samples == 0:
            return np.zeros(samples, dtype=np.int64), np.full(samples, tokens), (), ()
        if not isinstance(mask, Tensor) or mask.shape != ids.shape[:2]:
            found = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
            raise ValueError(f"{MASK} must be a tensor of shape {[samples, tokens]}, as {IDS} is, got {found}")
        is_real = (mask != 0).numpy(force=True)
        starts = is_real.argmax(axis=1)
        stops = np.where(is_real.any(axis=1), tokens - is_real[:, ::-1].argmax(axis=1), 1)
        sides = ("left",) * bool(starts.any()) + ("right",) * bool((is_real.any(axis=1) & ~is_real[:, -1]).any())
        padding = {}
        if len(padded := np.flatnonzero(stops - starts < tokens)):
            place = int(padded[0]), 0 if starts[padded[0]] else -1
            found_values = {name: named[name] for name in (IDS, LABELS) if name in named}
            padding = {name: int(x[place]) for name, x in found_values.items() if getattr(x, "shape", 0) == mask.shape}
        # A label that is not negative would be learnt from.
        return starts, stops, sides, tuple(pair for pair in padding.items() if pair[0] == IDS or pair[1] < 0)

    def _read_media(
        self, name: str, media: Media, ids: Tensor, named: dict[str, Any]
    ) -> dict[Path, tuple[Reading, ...]]:
        fields, data_name = self._options.media_fields(media), next(iter(media.fields))
        paths = {name_of(path): path for path in self._values if name_of(path) in fields}
        if data_name not in fields or not paths:
            return {}
        data, data_rows = named.get(data_name), fields[data_name]
        if all(
            (named[field].numel() if isinstance(named[field], Tensor) else len(named[field])) == 0 for field in paths
        ):
            return dict.fromkeys(paths.values(), ())
        if data is None:
            raise ValueError(f"the batch has {next(iter(paths))}, but no {data_name}")
        if isinstance(data, Tensor):
            data_rows.form(data_name, data, None)
        given = media.sizes(named) if callable(media.sizes) else named.get(media.sizes or "")
        if given is None:
            one = np.ones(1, dtype=np.int64)
            rows_in_all = data.shape[data_rows.dim] if isinstance(data, Tensor) else len(data)
            sizes = one.repeat(rows_in_all // max(1, data_rows.counts(data_name, one)[0]))
        else:
            sizes = read_sizes(media.sizes if isinstance(media.sizes, str) else f"the {name} sizes", given)

        readings: dict[Path, tuple[Reading, ...]] = {}
        item_ends = {path: np.append(0, np.cumsum(fields[field].counts(field, sizes))) for field, path in paths.items()}
        for field, path in paths.items():
            form = self._check_media_field(field, fields[field], named[field], int(item_ends[path][-1]))
            readings[path] = (Reading(MEDIA, self._containers[path], form),)
        counts = items_per_sample(name, media, self._options.token_ids.get(name), named, ids, sizes)
        costs = costs_of(self._options.costs.get(name, CostModel()), sizes)
        self.costs += np.bincount(np.repeat(np.arange(len(self)), counts), costs, len(self))
        for field, path in paths.items():
            value, ends = named[field], item_ends[path][np.append(0, np.cumsum(counts))]
            dim = fields[field].dims(value.dim())[0] if isinstance(value, Tensor) else 0
            self._media_cuts[path] = dim, ends
            self.sizes += np.diff(ends) * (row_bytes(value, dim) if isinstance(value, Tensor) else 0)
        return readings

    @staticmethod
    def _check_media_field(field: str, rows: Rows, value: Any, expected: int) -> TensorForm | None:
        if isinstance(value, Tensor):
            return rows.form(field, value, expected)
        if len(value) != expected:
            raise ValueError(f"{field} has {len(value)} entries, but its items have {expected}")
        return None

    def _readings(self, path: Path) -> tuple[Reading, ...]:
        value, container, name = self._values[path], self._containers[path], name_of(path)
        both = tuple(self._values[IDS,].shape[:2])
        shape = tuple(value.shape) if isinstance(value, Tensor) else (len(value),)
        free_dims = {
            TOKEN: (0, 1) if shape[:2] == both else None,
            POSITION: (1, 2) if shape[1:] == both else None,
            SAMPLE: range(len(shape)) if shape[0] == len(self) else None,
        }
        if name in self._options.fields:
            kinds = [self._options.fields[name]]
        elif name.endswith("position_ids"):
            kinds = [POSITION if len(shape) == 3 and shape[1:] == both else TOKEN]
        elif name in (IDS, MASK) or (name == LABELS and len(shape) > 1):
            kinds = [TOKEN]
        else:
            kinds = list(free_dims)
        found = tuple(
            Reading(kind, container, TensorForm.of(value, *dims) if isinstance(value, Tensor) else None)
            for kind in kinds
            if (dims := free_dims[kind]) is not None
        )
        if not found:
            raise ValueError(
                f"{name} has shape {list(shape)}, which is not per {' or '.join(kinds)} beside {IDS} of shape "
                f"{list(both)}; describe it in media, or give its kind in fields ({BATCH!r} stays on its rank)"
            )
        return found if len(self) else ()

    def sample(self, index: int, kinds: Mapping[Path, str]) -> Sample:
        start, stop, sample = int(self._starts[index]), int(self._stops[index]), {}
        for path, _ in self.form.fields:
            value, kind = self._values[path], kinds[path]
            if kind == MEDIA:
                dim, ends = self._media_cuts[path]
                first, last = ends[index : index + 2].tolist()
                if last > first:
                    sample[path] = (
                        value.narrow(dim, first, last - first) if isinstance(value, Tensor) else value[first:last]
                    )
            elif kind == POSITION:
                sample[path] = value[:, index, start:stop]
            else:
                sample[path] = value[index, start:stop] if kind == TOKEN else value[index]
        return sample
