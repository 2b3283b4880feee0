"""What each field is, decided from every rank's batches together, and joining samples into a micro-batch."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.samples.batch import BatchForm, Path, Reading, Sample, name_of
from pymmperf.balance.samples.options import IDS, LABELS, MASK, MEDIA, PACK, POSITION, SAMPLE, SLOTS, TOKEN, Options
from pymmperf.distributed.groups import current_device
from pymmperf.distributed.tensor_meta import FREE, TensorMeta, resized
from pymmperf.ops.segments import as_fill, pad_segments

_FILLER_TOKENS = 2  # Shifting the labels leaves one.


class Schema:
    """All ranks update it alike. What one step has shown holds for the later ones."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._readings: dict[Path, Reading] = {}
        self._ruled_out: set[tuple[Path, str]] = set()
        self._sides: set[str] = set()
        self._padding: dict[str, int] = {}
        self._known_per_sample: set[Path] = set()
        self.sample_shapes: dict[Path, tuple[int, ...]] = {}
        """For a micro-batch in which no sample has the field."""
        self._media_rows = {
            name: rows for media in options.media.values() for name, rows in options.media_fields(media).items()
        }
        counts = [media.counts for media in options.media.values()]
        self._optional = {"mm_token_type_ids", "token_type_ids", *counts, *options.fill}

    @property
    def kinds(self) -> dict[Path, str]:
        return {path: reading.kind for path, reading in self._readings.items()}

    def update(self, forms: Sequence[tuple[int, BatchForm]]) -> None:
        """From the distinct forms of a step's batches that have samples, each with a rank that holds one."""
        by_rank = [(rank, dict(form.fields)) for rank, form in forms]
        paths = dict.fromkeys(path for _, fields in by_rank for path in fields)
        self._readings = {path: self._decide(path, by_rank) for path in paths}
        for _, form in forms:
            self._sides.update(form.padded_sides)
            self._padding = dict(form.padding) | self._padding
        self._warn_of_per_item_fields([form for _, form in forms])
        for path, reading in self._readings.items():
            if reading.form is not None:
                try:  # Now, while every rank would raise.
                    as_fill(self._fill(path), reading.form.dtype)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name_of(path)} cannot be padded: {error}") from None

    def _warn_of_per_item_fields(self, forms: list[BatchForm]) -> None:
        """A field with an entry for each image looks per-sample for as long as there are as many images as samples."""
        self._known_per_sample.update(path for form in forms if not form.items_like_samples for path, _ in form.fields)
        for path in (path for form in forms if form.items_like_samples > 1 for path, _ in form.fields):
            name, kind = name_of(path), self._readings[path].kind
            if (
                kind == SAMPLE
                and path not in self._known_per_sample
                and name not in {*self._options.fields, *self._optional}
            ):
                message = f"{name} is taken as per-sample, but could be per-item; name it in fields or in media"
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _decide(self, path: Path, by_rank: list[tuple[int, dict[Path, tuple[Reading, ...]]]]) -> Reading:
        name = name_of(path)
        (first_rank, first), *others = [(rank, fields[path]) for rank, fields in by_rank if path in fields]
        lacking = [rank for rank, fields in by_rank if path not in fields]
        if lacking and first[0].kind not in (MEDIA, SLOTS) and name not in self._optional:
            raise ValueError(
                f"a batch on rank {first_rank} of the group has {name}, but one on rank {lacking[0]} does not; "
                "add it everywhere, or give its default in fill"
            )
        possible = list(first)
        for rank, readings in others:
            if not (shared := [reading for reading in possible if reading in readings]):
                raise ValueError(
                    f"{name} is {possible[0]} in a batch on rank {first_rank} of the group, "
                    f"but {readings[0]} in one on rank {rank}"
                    + (
                        "; media whose sizes differ in a further dim need a pad_dim"
                        if readings[0].kind == MEDIA
                        else ""
                    )
                )
            possible = shared
        # A per-sample field looks per-token whenever its width happens to equal the batch's length.
        chosen = next((each for each in possible if (path, each.kind) not in self._ruled_out), possible[0])
        if chosen.kind == SAMPLE:
            self._ruled_out |= {(path, TOKEN), (path, POSITION)}
        return chosen

    def _fill(self, path: Path) -> Any:
        name = name_of(path)
        default = self._media_rows[name].fill if name in self._media_rows else 0
        if name.endswith(LABELS):
            default = self._options.fill.get(LABELS, self._padding.get(LABELS, -100))
        return self._options.fill.get(name, self._padding.get(name, default))

    def collate(self, samples: list[Sample], constants: dict[Path, Any], least_length: int = 0) -> dict[Any, Any]:
        if not samples and self._options.filler:
            samples = [self._filler()]
        flat = dict(constants)
        for path, reading in self._readings.items():
            values = [sample.get(path) for sample in samples]
            if reading.kind in (PACK, MEDIA, SLOTS):
                if present := [value for value in values if value is not None]:
                    joined = self._join(path, reading, present)
                    if reading.kind == SLOTS:
                        joined = pad_segments(joined, [0 if value is None else len(value) for value in values])
                    flat[path] = self._wrapped(joined, reading)
            elif reading.form is None:
                missing = self._options.fill.get(name_of(path))
                flat[path] = self._wrapped([sample.get(path, missing) for sample in samples], reading)
            elif reading.kind == SAMPLE:
                flat[path] = self._wrapped(self._stack(path, reading.form, values), reading)
            else:
                lengths = [len(sample[IDS,]) for sample in samples]
                flat[path] = self._wrapped(self._pad_tokens(path, reading.form, values, lengths, least_length), reading)
        return nested(flat)

    def _filler(self) -> Sample:
        """A short text with no labels, since models refuse a batch of no samples."""
        fills = {(IDS,): self._fill((IDS,)), (MASK,): 1}
        forms = {path: self._readings[path].form for path in fills if path in self._readings}
        return {path: _full(form, 0, _FILLER_TOKENS, fills[path]) for path, form in forms.items() if form is not None}

    @staticmethod
    def _wrapped(value: Any, reading: Reading) -> Any:
        if reading.container == "array":
            return value.numpy()
        if reading.container == "objects":
            return np.array(value) if all(isinstance(x, str) for x in value) else np.fromiter(value, object)
        return tuple(value) if reading.container == "tuple" else value

    def _join(self, path: Path, reading: Reading, parts: list[Any]) -> Any:
        form = reading.form
        if reading.kind == PACK:
            return parts[0] if form is None else parts[0].to(current_device(form.device_type))
        if form is None:
            return [item for part in parts for item in part]
        dim, pad_dim = self._media_rows[name_of(path)].dims(len(form.shape))
        if pad_dim is not None:
            width = max(part.shape[pad_dim] for part in parts)
            parts = [resized(part, pad_dim, width, self._fill(path)) for part in parts]
        return torch.cat([part.to(current_device(form.device_type)) for part in parts], dim)

    def _stack(self, path: Path, form: TensorMeta, values: list[Any]) -> Tensor:
        """Padded on the right in every dim."""
        shapes = [value.shape for value in values if value is not None] or [self.sample_shapes[path]]
        shape = map(max, zip(*shapes, strict=True))
        stacked = form.empty().new_full((len(values), *shape), self._fill(path))
        for index, value in enumerate(values):
            if value is not None:
                stacked[index][tuple(slice(size) for size in value.shape)] = value
        return stacked

    def _pad_tokens(self, path: Path, form: TensorMeta, values: list[Any], lengths: list[int], least: int) -> Tensor:
        dim, fill, multiple = form.shape.index(FREE), self._fill(path), self._options.pad_to_multiple
        none = _full(form, dim, 0, fill)
        parts = [
            _full(form, dim, length, fill) if value is None else value.to(none.device)
            for value, length in zip(values, lengths, strict=True)
        ]
        side = self._options.side or ("left" if self._sides == {"left"} else "right")
        length = -(-max([least, *lengths]) // multiple) * multiple
        return pad_segments(torch.cat([none, *parts], dim), lengths, dim=dim, length=length, side=side, fill=fill)


def _full(form: TensorMeta, dim: int, tokens: int, fill: Any) -> Tensor:
    """One sample's part of a per-token field whose samples are at `dim`."""
    return form.empty().new_full((*form.shape[:dim], tokens, *form.shape[dim + 2 :]), fill)


def nested(flat: dict[Path, Any]) -> dict[Any, Any]:
    batch: dict[Any, Any] = {}
    for (*parents, key), value in flat.items():
        level = batch
        for parent in parents:
            if not isinstance(level.get(parent), dict) or not level[parent]:
                level[parent] = {}
            level = level[parent]
        level[key] = value
    return batch
