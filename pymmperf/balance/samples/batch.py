"""Reading one batch: what its fields may be, and the samples in it. Nothing here communicates."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.costs import CostModel, costs_of
from pymmperf.balance.modality import divide_field
from pymmperf.balance.samples.media import Media, find_placeholders, items_per_sample, media_sizes, used_slots
from pymmperf.balance.samples.options import (
    BATCH,
    IDS,
    LABELS,
    MASK,
    MEDIA,
    PACK,
    POSITION,
    SAMPLE,
    SLOTS,
    TEXT,
    TOKEN,
    Options,
)
from pymmperf.balance.samples.padding import find_padding
from pymmperf.context_parallel.documents import BoolArray, find_documents
from pymmperf.distributed.tensor_meta import TensorMeta, row_bytes
from pymmperf.ops.checks import IntArray, check_item_count, check_tensor, check_token_count

_BYTES_PER_TOKEN = 24  # An id, a mask and a label in int64.

Path = tuple[Any, ...]
Sample = dict[Path, Any]
"""Without its padding. Tensors have lost the dim of the samples; media fields keep that of their items."""


class Reading(NamedTuple):
    """One way to take a field."""

    kind: str
    container: str
    """"tensor", "array", "list", "tuple" or "objects", which is an array that no tensor can hold."""
    meta: TensorMeta | None = None

    def __str__(self) -> str:
        return f"per {self.kind}, {self.meta or f'a {self.container}'}"


class BatchMeta(NamedTuple):
    """What the other ranks learn of a batch, beside its samples' sizes."""

    fields: tuple[tuple[Path, tuple[Reading, ...]], ...]
    """Each field's possible readings, the likeliest first."""
    padded_sides: tuple[str, ...]
    padding: tuple[tuple[str, int], ...]
    items_like_samples: int
    """1 if some media have as many items as there are samples, and 2 if those are not one in each."""
    has_labels_on_padding: bool
    is_packed: bool
    """Whether only `position_ids` keeps a row's documents apart, which a mask with zeros would undo."""
    constants: tuple[tuple[Path, Any], ...]
    """The numbers and strings that the user has not declared to be per-batch."""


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


def _is_empty(value: Any) -> bool:
    return value.numel() == 0 if isinstance(value, Tensor) else len(value) == 0


class Batch:
    def __init__(self, given: Any, options: Options) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"a batch must be a dict, got a {type(given).__name__}")
        self.given, self._options, self._items_like_samples = given, options, 0
        self.container: Any = type(given) if isinstance(given, UserDict) else dict
        """transformers' BatchFeature is worth keeping for its `to`."""
        self._values: dict[Path, Any] = {}
        self._containers: dict[Path, str] = {}
        self.constants: dict[Path, Any] = {}
        for path, value in _flatten(given):
            converted, container = _as_tensor_or_list(value)
            kind = options.kind_of(name_of(path))
            if value is None or kind == BATCH or (not container and kind != PACK):
                self.constants[path] = value
                continue
            converted, container = (value, "") if kind == PACK else (converted, container)
            if isinstance(converted, Tensor):
                check_tensor(name_of(path), converted)
                if converted.requires_grad:
                    raise ValueError(f"{name_of(path)} requires a gradient, which a sample that moves would lose")
            self._values[path], self._containers[path] = converted, container
        named = {name_of(path): value for path, value in self._values.items()}

        ids = named.get(IDS)
        if not isinstance(ids, Tensor) or ids.dim() < 2:
            found = list(ids.shape) if isinstance(ids, Tensor) else type(given.get(IDS)).__name__
            raise ValueError(f"a batch needs {IDS}, a tensor [samples, tokens], got {found}; it has {list(given)}")
        check_item_count(IDS, range(len(ids)))
        check_token_count(IDS, *ids.shape[:2])
        placeholders = {
            name: find_placeholders(media, options.token_ids.get(name), named, ids)
            for name, media in options.media.items()
            if not _is_empty(named.get(next(iter(media.fields)), ())) and len(ids)
        }
        # Where each sample is merely assumed to have one item, none of them is a masked dummy.
        marks = [
            x for n, x in placeholders.items() if x is not None or len(ids) == 1 or options.media[n].counts in named
        ]
        padding = find_padding(ids, named, marks, options.fill.get(IDS, 0))
        self._starts, self._stops, self.has_masked_media = padding.starts, padding.stops, padding.has_masked_media
        self.lengths = self._stops - self._starts
        self.costs = costs_of(options.costs.get(TEXT, CostModel()), self.lengths)
        self.sizes = self.lengths * _BYTES_PER_TOKEN
        """Roughly each sample's bytes."""
        self._media_bounds: dict[Path, tuple[int, IntArray]] = {}
        readings: dict[Path, tuple[Reading, ...]] = {}
        for name, media in options.media.items():
            readings |= self._read_media(name, media, placeholders.get(name), named)
        readings = {path: readings[path] if path in readings else self._readings(path) for path in self._values}
        fields = tuple((path, found) for path, found in readings.items() if found)
        self.meta = BatchMeta(
            fields=fields,
            padded_sides=padding.sides,
            padding=padding.values,
            items_like_samples=self._items_like_samples,
            has_labels_on_padding=padding.has_labels,
            is_packed=self._is_packed(named),
            constants=tuple(self._plain_constants()),
        )

    def _is_packed(self, named: dict[str, Any]) -> bool:
        if not isinstance(named.get("position_ids"), Tensor) or any(self._options.kind_of(n) == PACK for n in named):
            return False
        bounds, _ = find_documents({IDS: named[IDS], "position_ids": named["position_ids"]})
        return len(bounds) > len(self) + 1 and (MASK not in named or bool(named[MASK].all()))

    def _plain_constants(self) -> Iterator[tuple[Path, Any]]:
        for path, value in self.constants.items():
            if name_of(path) not in self._options.fields:
                plain = value.item() if isinstance(value, (Tensor, np.ndarray, np.generic)) else value
                if isinstance(plain, (int, float, str)):
                    yield path, plain

    def __len__(self) -> int:
        return len(self._starts)

    def _read_media(
        self, name: str, media: Media, placeholders: BoolArray | None, named: dict[str, Any]
    ) -> dict[Path, tuple[Reading, ...]]:
        fields, data_name = self._options.media_fields(media), next(iter(media.fields))
        paths = {name_of(path): path for path in self._values if name_of(path) in fields}
        if data_name not in fields or not paths:
            return {}
        if all(_is_empty(named[field]) for field in paths):
            return dict.fromkeys(paths.values(), ())
        if data_name not in paths:
            raise ValueError(f"the batch has {next(iter(paths))}, but no {data_name}")
        counts, kind = None, MEDIA
        if media.in_slots(named) if callable(media.in_slots) else media.in_slots:
            counts, used = used_slots(len(self), {field: named[field] for field in (data_name, *paths)})
            named, kind = named | used, SLOTS
            self._values.update({path: used[field] for field, path in paths.items()})
        sizes = media_sizes(name, media, named)
        divided = {path: divide_field(field, named[field], fields[field], sizes) for field, path in paths.items()}
        if counts is None:
            counts = items_per_sample(name, media, placeholders, named, len(self), sizes)
            if len(sizes) == len(self):
                self._items_like_samples = max(self._items_like_samples, 1 + bool((counts != 1).any()))
        costs = costs_of(self._options.costs.get(name, CostModel()), sizes)
        self.costs += np.bincount(np.repeat(np.arange(len(self)), counts), costs, len(self))
        for path, (rows, dim, meta) in divided.items():
            ends = np.append(0, np.cumsum(rows))[np.append(0, np.cumsum(counts))]
            self._media_bounds[path] = dim, ends
            self.sizes += np.diff(ends) * (0 if meta is None else row_bytes(self._values[path], dim))
        return {path: (Reading(kind, self._containers[path], each.meta),) for path, each in divided.items()}

    def _readings(self, path: Path) -> tuple[Reading, ...]:
        value, container, name = self._values[path], self._containers[path], name_of(path)
        both = tuple(self._values[IDS,].shape[:2])
        if self._options.kind_of(name) == PACK:
            if len(self) != 1 or self.lengths[0] != both[1] or self._options.pad_to_multiple > 1:
                raise ValueError(
                    f"{name} describes a packed batch, which must be one row with no padding, before and after "
                    f"balancing; {IDS} has shape {list(both)}"
                )
            return (Reading(PACK, container, TensorMeta.of(value, 0) if isinstance(value, Tensor) else None),)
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
            Reading(kind, container, TensorMeta.of(value, *dims) if isinstance(value, Tensor) else None)
            for kind in kinds
            if (dims := free_dims[kind]) is not None
        )
        if not found:
            raise ValueError(
                f"{name} has shape {list(shape)}, which is not per {' or '.join(kinds)} beside {IDS} of shape "
                f"{list(both)}; describe it in media, or give its kind in fields "
                f"({BATCH!r} is for what does not describe the samples)"
            )
        return found if len(self) else ()

    def sample_shapes(self) -> dict[Path, tuple[int, ...]]:
        """Return one sample's shape in each tensor that may be per-sample."""
        fields = (path for path, readings in self.meta.fields if readings[-1].kind == SAMPLE and readings[-1].meta)
        return {path: tuple(self._values[path].shape[1:]) for path in fields}

    def sample(self, index: int, kinds: Mapping[Path, str]) -> Sample:
        start, stop, sample = int(self._starts[index]), int(self._stops[index]), {}
        for path, _ in self.meta.fields:
            value, kind = self._values[path], kinds[path]
            if kind == PACK:
                sample[path] = value
            elif kind in (MEDIA, SLOTS):
                dim, ends = self._media_bounds[path]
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
