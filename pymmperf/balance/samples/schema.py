"""What each field is, decided from every rank's batches together, and joining samples into a micro-batch."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.samples.batch import BatchMeta, Path, Reading, Sample, name_of
from pymmperf.balance.samples.options import IDS, LABELS, MASK, MEDIA, PACK, POSITION, SAMPLE, SLOTS, TOKEN, Options
from pymmperf.balance.samples.packing import POSITIONS, pack_row
from pymmperf.context_parallel.documents import DUMMY_MARK
from pymmperf.distributed.groups import current_device
from pymmperf.distributed.tensor_meta import FREE, TensorMeta, resized
from pymmperf.ops.checks import IntArray
from pymmperf.ops.segments import as_fill, pad_segments

_SAVED = ("ruled_out", "sides", "padding", "known_per_sample", "has_labels_on_padding", "is_packed")
_SHIFTED_AND_POSITIONS = ("shift_labels",), ("position_ids",)


class Schema:
    """All ranks update it alike. What one step has shown holds for the later ones."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._readings: dict[Path, Reading] = {}
        self._ruled_out: set[tuple[Path, str]] = set()
        self._sides: set[str] = set()
        self._padding: dict[str, int] = {}
        self._known_per_sample: set[Path] = set()
        self._has_labels_on_padding = self._is_packed = False
        self.constants: dict[Path, Any] = {}
        """For a rank that has had no batch of its own."""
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

    @property
    def dtypes(self) -> dict[Path, torch.dtype]:
        return {path: reading.meta.dtype for path, reading in self._readings.items() if reading.meta is not None}

    def state_dict(self) -> dict[str, Any]:
        return {"sample_shapes": self.sample_shapes, **{name: getattr(self, f"_{name}") for name in _SAVED}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({f"_{name}": state[name] for name in _SAVED}, sample_shapes=state["sample_shapes"])

    def update(self, metas: Sequence[tuple[int, BatchMeta]]) -> None:
        """Learn from the distinct metadata of a step's batches that have samples, each with a rank that holds one."""
        by_rank = [(rank, dict(meta.fields)) for rank, meta in metas]
        paths = dict.fromkeys(path for _, fields in by_rank for path in fields)
        self._readings = {path: self._decide(path, by_rank) for path in paths}
        for _, meta in metas:
            self._sides.update(meta.padded_sides)
            self._padding = dict(meta.padding) | self._padding
            self._has_labels_on_padding |= meta.has_labels_on_padding
            self._is_packed |= meta.is_packed
        self.constants = dict(metas[0][1].constants)
        self._warn_of_constants([dict(meta.constants) for _, meta in metas])
        self._warn_of_per_item_fields([meta for _, meta in metas])
        if self._is_packed and self._options.side == "left":
            _warn("rows that are packed by position_ids are padded on the right, since a mask would join the documents")
        has_grids = any(name_of(path).endswith("_grid_thw") for path in paths)
        if self._options.pack and has_grids and self._options.positions is None and (POSITIONS,) not in paths:
            raise ValueError("to be packed, batches with grids need M-RoPE's position_ids, or patch to make them")
        for path, reading in self._readings.items():
            if self._options.pack and (self._is_packed or reading.kind == PACK):
                raise ValueError("pack=True is for padded batches, but these are packed already")
            if self._options.pack and reading.kind in (TOKEN, POSITION) and reading.container != "tensor":
                raise ValueError(f"pack=True needs tensors, but {name_of(path)} is {reading.container!r}")
            if reading.meta is not None:
                try:  # Now, while every rank would raise.
                    as_fill(self._fill(path), reading.meta.dtype)
                except (TypeError, ValueError) as error:
                    raise type(error)(f"{name_of(path)} cannot be padded: {error}") from None

    @staticmethod
    def _warn_of_constants(by_batch: list[dict[Path, Any]]) -> None:
        for path in dict.fromkeys(path for constants in by_batch for path in constants):
            if len({repr(constants.get(path)) for constants in by_batch}) > 1:
                _warn(
                    f"{name_of(path)} differs between batches, but does not travel with their samples; "
                    "give it an entry for each sample, or declare it in fields as 'batch'"
                )

    def _warn_of_per_item_fields(self, metas: list[BatchMeta]) -> None:
        """A field with an entry for each image looks per-sample for as long as there are as many images as samples."""
        self._known_per_sample.update(path for meta in metas if not meta.items_like_samples for path, _ in meta.fields)
        for path in (path for meta in metas if meta.items_like_samples > 1 for path, _ in meta.fields):
            name, kind = name_of(path), self._readings[path].kind
            if (
                kind == SAMPLE
                and path not in self._known_per_sample
                and name not in {*self._options.fields, *self._optional}
            ):
                _warn(f"{name} is taken as per-sample, but could be per-item; name it in fields or in media")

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
        if (name := name_of(path)) == MASK:
            return 0
        default = self._media_rows[name].fill if name in self._media_rows else 0
        if name.endswith(LABELS):
            default = self._options.fill.get(LABELS, self._padding.get(LABELS, -100))
        return self._options.fill.get(name, self._padding.get(name, default))

    def collate(self, samples: list[Sample], constants: dict[Path, Any], min_length: int = 0) -> dict[Any, Any]:
        if is_dummy := not samples and self._options.filler:
            samples = [self._dummy_sample()]
        flat, lengths, multiple = dict(constants), [len(x[IDS,]) for x in samples], self._options.pad_to_multiple
        length = -(-max([min_length, *lengths]) // multiple) * multiple
        side = self._options.side or ("left" if self._sides == {"left"} else "right")
        side = "right" if self._is_packed or self._options.pack else side
        for path, reading in self._readings.items():
            values = [sample.get(path) for sample in samples]
            if reading.kind in (PACK, MEDIA, SLOTS):
                if present := [value for value in values if value is not None]:
                    joined = self._join(path, reading, present)
                    if reading.kind == SLOTS:
                        joined = pad_segments(joined, [0 if value is None else len(value) for value in values])
                    flat[path] = self._wrapped(joined, reading)
            elif reading.meta is None:
                missing = self._options.fill.get(name_of(path))
                flat[path] = self._wrapped([sample.get(path, missing) for sample in samples], reading)
            elif reading.kind == SAMPLE:
                flat[path] = self._wrapped(self._stack(path, reading.meta, values), reading)
            else:
                padded = self._pad_tokens(path, reading.meta, values, lengths, length, side)
                if path == (LABELS,) and side == "left" and not (self._has_labels_on_padding or _are_shifted(samples)):
                    _move_first_labels(padded, length - np.array(lengths, dtype=np.int64), self._fill(path))
                if is_dummy and name_of(path).endswith(LABELS):
                    setattr(padded, DUMMY_MARK, True)
                flat[path] = self._wrapped(padded, reading)

        if self._options.pack and samples and not is_dummy:
            keeps_firsts = self._options.keeps_first_labels or _are_shifted(samples)
            first_label = None if keeps_firsts else self._fill((LABELS,))
            return nested(pack_row(flat, self.kinds, lengths, first_label, self._options.positions))
        is_padded, has_mask = min(lengths, default=length) < length, (MASK,) in self._readings
        if is_padded and side == "left" and not has_mask:  # On the right, causal attention hides the padding.
            ids = self._readings[IDS,]
            assert ids.meta is not None
            mask = TensorMeta(torch.int64, (FREE, FREE), ids.meta.device_type)
            flat[MASK,] = self._wrapped(
                self._pad_tokens((MASK,), mask, [None] * len(lengths), lengths, length, side), ids
            )
        elif is_padded and not has_mask and all(flat.get(path) is not None for path in _SHIFTED_AND_POSITIONS):
            shift_labels, positions = (torch.as_tensor(flat[path]) for path in _SHIFTED_AND_POSITIONS)
            _continue_positions(shift_labels, positions, lengths)
        if self._is_packed and not is_dummy and (len(samples) > 1 or (is_padded and has_mask)):
            _warn(
                "transformers' flash attention separates documents by position_ids only in a single row with no "
                "masked padding; with it, use micro_batch_size=1 and no attention_mask"
            )
        return nested(flat)

    def _dummy_sample(self) -> Sample:
        """Models refuse a batch of no samples. One token predicts nothing, so no loss counts it as a sample."""
        meta = self._readings[IDS,].meta
        assert meta is not None
        return {(IDS,): _full(meta, 0, 1, self._fill((IDS,)))}

    @staticmethod
    def _wrapped(value: Any, reading: Reading) -> Any:
        if reading.container == "array":
            return value.numpy()
        if reading.container == "objects":
            return np.array(value) if all(isinstance(x, str) for x in value) else np.fromiter(value, object)
        return tuple(value) if reading.container == "tuple" else value

    def _join(self, path: Path, reading: Reading, parts: list[Any]) -> Any:
        meta = reading.meta
        if reading.kind == PACK:
            return parts[0] if meta is None else parts[0].to(current_device(meta.device_type))
        if meta is None:
            return [item for part in parts for item in part]
        dim, pad_dim = self._media_rows[name_of(path)].dims(len(meta.shape))
        if pad_dim is not None:
            width = max(part.shape[pad_dim] for part in parts)
            parts = [resized(part, pad_dim, width, self._fill(path)) for part in parts]
        return torch.cat([part.to(current_device(meta.device_type)) for part in parts], dim)

    def _stack(self, path: Path, meta: TensorMeta, values: list[Any]) -> Tensor:
        """Padded on the right in every dim."""
        shapes = [value.shape for value in values if value is not None] or [self.sample_shapes[path]]
        shape = map(max, zip(*shapes, strict=True))
        stacked = meta.empty().new_full((len(values), *shape), self._fill(path))
        for index, value in enumerate(values):
            if value is not None:
                stacked[index][tuple(slice(size) for size in value.shape)] = value
        return stacked

    def _pad_tokens(
        self, path: Path, meta: TensorMeta, values: list[Any], lengths: list[int], length: int, side: str
    ) -> Tensor:
        dim, fill = meta.shape.index(FREE), self._fill(path)
        none = _full(meta, dim, 0, fill)
        parts = [
            _full(meta, dim, tokens, 1 if path == (MASK,) else fill) if value is None else value.to(none.device)
            for value, tokens in zip(values, lengths, strict=True)
        ]
        return pad_segments(torch.cat([none, *parts], dim), lengths, dim=dim, length=length, side=side, fill=fill)


def _are_shifted(samples: list[Sample]) -> bool:
    """Whether the labels are evidently the next ids already, so that a sample's first label counts."""
    differs = False
    for sample in samples:
        ids, labels = sample[IDS,], sample.get((LABELS,))
        if not isinstance(labels, Tensor) or labels.shape != ids.shape:
            return False
        ids, labels = ids.cpu(), labels.cpu()
        if ((labels[:-1] >= 0) & (labels[:-1] != ids[1:])).any():
            return False
        differs |= bool(((labels >= 0) & (labels != ids)).any())
    return differs


def _move_first_labels(labels: Tensor, starts: IntArray, fill: Any) -> None:
    """Move each sample's first label to column 0, where shifting drops it, as it does without padding.

    In its place it would be predicted from the padding. Removing it would change the weights of "sqrt_weighted".
    """
    rows = np.flatnonzero(starts)
    firsts = labels[rows, starts[rows]]
    labels[rows, starts[rows]] = firsts.where(firsts < 0, fill)
    labels[rows, 0] = firsts.where(firsts >= 0, fill)


def _continue_positions(shift_labels: Tensor, positions: Tensor, lengths: list[int]) -> None:
    """Keep the padding inside a document whose last token has a label. The loss drops that label if another follows."""
    for row, length in enumerate(lengths):
        if shift_labels[row, length - 1] >= 0:
            steps = torch.arange(1, positions.shape[-1] - length + 1, device=positions.device)
            positions[..., row, length:] = positions[..., row, length - 1 : length] + steps


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def _full(meta: TensorMeta, dim: int, tokens: int, fill: Any) -> Tensor:
    """Return one sample's part of a per-token field whose samples are at `dim`."""
    return meta.empty().new_full((*meta.shape[:dim], tokens, *meta.shape[dim + 2 :]), fill)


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
