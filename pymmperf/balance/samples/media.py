"""`Media`: the fields of a batch that hold images, videos or audio, and which sample each item belongs to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pymmperf.balance.rows import Rows, lengths_of, read_sizes
from pymmperf.ops.checks import IntArray, as_int_array, check_tensor, checked_total


@dataclass(frozen=True, kw_only=True)
class Media:
    """Items of one kind, joined in the order of their samples."""

    fields: Mapping[str, Rows]
    """The first holds the data; the others are optional, and may be lists."""
    sizes: str | Callable[[Mapping[str, Any]], Any] | None = None
    """The field with each item's length or grid, or a function from the batch to those. Without, a row is an item."""
    counts: str | None = None
    """An optional field with the number of items in each sample."""
    token_type: int | None = None
    """Marks the items' tokens in `mm_token_type_ids`."""
    in_slots: bool | Callable[[Mapping[str, Any]], bool] = False
    """Whether the fields are [samples, slots, ...], where a slot is unused if its data is all zeros."""

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping) or not self.fields:
            raise TypeError(f"fields must map at least one field to its Rows, got {self.fields!r}")
        for name, rows in self.fields.items():
            if not isinstance(rows, Rows):
                raise TypeError(f"fields[{name!r}] must be Rows, got {rows!r}")

    @property
    def all_fields(self) -> dict[str, Rows]:
        return {**self.fields, **({self.sizes: Rows(1)} if isinstance(self.sizes, str) else {})}


def _audio_frames(batch: Mapping[str, Any]) -> Any:
    mask = batch.get("feature_attention_mask")
    return None if mask is None else (mask != 0).sum(-1)


STANDARD_MEDIA = {
    "image": Media(
        fields={"pixel_values": Rows(), "image_sizes": Rows(1), "pixel_attention_mask": Rows(1)},
        sizes="image_grid_thw",
        counts="text_img_num",
        token_type=1,
        in_slots=lambda batch: "pixel_attention_mask" in batch and np.ndim(batch["pixel_values"]) == 5,
    ),
    "video": Media(
        fields={"pixel_values_videos": Rows(), "second_per_grid_ts": Rows(1), "video_second_per_grid": Rows(1)},
        sizes="video_grid_thw",
        token_type=2,
    ),
    "audio": Media(
        fields={"input_features": Rows(1, pad_dim=-1), "feature_attention_mask": Rows(1, pad_dim=-1)},
        sizes=_audio_frames,
    ),
}


def items_per_sample(
    name: str, media: Media, token_id: int | None, batch: Mapping[str, Any], ids: Tensor, sizes: IntArray
) -> IntArray:
    samples, items = len(ids), len(sizes)
    if media.counts is not None and batch.get(media.counts) is not None:
        given = batch[media.counts]
        counts = as_int_array(media.counts, given.reshape(-1) if isinstance(given, Tensor) else given)
        if len(counts) != samples or checked_total(media.counts, counts) != items:
            raise ValueError(f"{media.counts} is {counts.tolist()}, but {samples} samples have {items} {name} items")
        return counts
    if token_id is not None:
        return _count_by_tokens(name, (ids == token_id).numpy(force=True), lengths_of(sizes))
    types = batch.get("mm_token_type_ids")
    if media.token_type is not None and isinstance(types, Tensor) and types.shape == ids.shape:
        return _count_by_tokens(name, (types == media.token_type).numpy(force=True), lengths_of(sizes))
    if samples not in (1, items):
        field = f", or add the field {media.counts!r}" if media.counts else ""
        raise ValueError(
            f"{samples} samples have {items} {name} items, and nothing says which are whose; "
            f"give the {name} token's id{field}"
        )
    return np.full(samples, items // samples)


def _count_by_tokens(name: str, is_token: np.ndarray, lengths: IntArray) -> IntArray:
    """Tokens are in proportion to lengths, even where items touch or text divides a video. Or each run is an item."""
    tokens, by_share = is_token.sum(axis=1), None
    if tokens.any() and lengths.all():
        item_ends = np.append(0, np.cumsum(lengths)) * tokens.sum()
        sample_ends = np.append(0, np.cumsum(tokens)) * lengths.sum()
        if not (item_ends % lengths.sum()).any() and np.isin(sample_ends, item_ends).all():
            by_share = np.diff(np.searchsorted(item_ends, sample_ends))
    runs = (is_token[:, 1:] & ~is_token[:, :-1]).sum(axis=1) + is_token[:, :1].sum(axis=1)
    if runs.sum() == len(lengths) and (by_share is None or (by_share == runs).all()):
        return runs
    if runs.sum() != len(lengths) and by_share is not None:
        return by_share
    raise ValueError(
        f"the samples have {tokens.tolist()} {name} tokens in {runs.tolist()} runs, which does not show whose the "
        f"{len(lengths)} items of lengths {lengths[:16].tolist()}{'...' * (len(lengths) > 16)} are; "
        "if the batch is right, give it a field of counts"
    )


def read_item_sizes(name: str, media: Media, batch: Mapping[str, Any]) -> IntArray:
    data_name, rows = next(iter(media.fields.items()))
    data = batch[data_name]
    if isinstance(data, Tensor):
        rows.form(data_name, data, None)
    given = media.sizes(batch) if callable(media.sizes) else batch.get(media.sizes or "")
    if given is None:
        return rows.unit_sizes(data_name, data.shape[rows.dim] if isinstance(data, Tensor) else len(data))
    return read_sizes(media.sizes if isinstance(media.sizes, str) else f"the {name} sizes", given)


def used_slots(samples: int, fields: dict[str, Any]) -> tuple[IntArray, dict[str, Tensor]]:
    """How many slots each sample uses, and the fields with those joined. The first field holds the data."""
    data = next(iter(fields.values()))
    for name, x in fields.items():
        check_tensor(name, x)
        if x.dim() < 2 or x.shape[:2] != (samples, data.shape[1]):
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{samples} samples, slots, ...]")
    is_used = data.reshape(*data.shape[:2], -1).any(dim=2).bool()
    return is_used.sum(dim=1).numpy(force=True), {name: x[is_used] for name, x in fields.items()}
