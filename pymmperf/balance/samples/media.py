"""`Media`: the fields of a batch that hold images, videos or audio, and which sample each item belongs to."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pymmperf.balance.modality import check_fields, read_item_sizes
from pymmperf.balance.rows import Rows, lengths_of
from pymmperf.context_parallel.documents import BoolArray
from pymmperf.ops.checks import IntArray, as_int_array, check_tensor, checked_total


@dataclass(frozen=True, kw_only=True)
class Media:
    """Describes the fields of a batch that hold items of one kind, joined in the order of their samples.

    Raises:
        TypeError: if `fields` does not map names to `Rows`.

    Example:
        >>> clouds = pymmperf.Media(fields={"xyz": pymmperf.Rows()}, sizes="points", counts="clouds")
        >>> batch = {"input_ids": torch.ones(2, 4), "xyz": torch.ones(7, 3), "points": [2, 4, 1], "clouds": [2, 1]}
        >>> micro_batches = pymmperf.balance_samples([batch], media={"cloud": clouds}, micro_batch_size=1)
        >>> [len(each["xyz"]) for each in micro_batches]
        [6, 1]
    """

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
        check_fields("fields", self.fields)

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


def find_placeholders(media: Media, token_id: int | None, batch: Mapping[str, Any], ids: Tensor) -> BoolArray | None:
    """Return [samples, tokens], which marks the items' tokens, or None if nothing shows them."""
    types = batch.get("mm_token_type_ids")
    if token_id is not None:
        return (ids == token_id).reshape(*ids.shape[:2], -1).any(-1).numpy(force=True)
    if media.token_type is not None and isinstance(types, Tensor) and types.shape == ids.shape[:2]:
        return (types == media.token_type).numpy(force=True)
    return None


def items_per_sample(
    name: str, media: Media, placeholders: BoolArray | None, batch: Mapping[str, Any], samples: int, sizes: IntArray
) -> IntArray:
    """Match items to samples by a field of counts, else by the placeholders, else one to each."""
    items = len(sizes)
    if media.counts is not None and batch.get(media.counts) is not None:
        given = batch[media.counts]
        counts = as_int_array(media.counts, given.reshape(-1) if isinstance(given, Tensor) else given)
        if len(counts) != samples or checked_total(media.counts, counts) != items:
            raise ValueError(f"{media.counts} is {counts.tolist()}, but {samples} samples have {items} {name} items")
        return counts
    if placeholders is not None:
        return _count_by_tokens(name, placeholders, lengths_of(sizes))
    if samples != 1:
        remedy = f"give the {name} token's id" + (f", or add the field {media.counts!r}" if media.counts else "")
        if samples != items:
            raise ValueError(f"{samples} samples have {items} {name} items, and nothing says which are whose; {remedy}")
        message = f"balance_samples assumes one {name} in each sample, since nothing says which are whose; {remedy}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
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


def media_sizes(name: str, media: Media, batch: Mapping[str, Any]) -> IntArray:
    data_name, rows = next(iter(media.fields.items()))
    given = media.sizes(batch) if callable(media.sizes) else batch.get(media.sizes or "")
    sizes_name = media.sizes if isinstance(media.sizes, str) else f"the {name} sizes"
    return read_item_sizes(data_name, batch[data_name], rows, sizes_name, given)


def used_slots(samples: int, fields: dict[str, Any]) -> tuple[IntArray, dict[str, Tensor]]:
    """How many slots each sample uses, and the fields with those joined. The first field holds the data."""
    data = next(iter(fields.values()))
    for name, x in fields.items():
        check_tensor(name, x)
        if x.dim() < 2 or x.shape[:2] != (samples, data.shape[1]):
            raise ValueError(f"{name} has shape {list(x.shape)}, but must be [{samples} samples, slots, ...]")
    is_used = data.reshape(*data.shape[:2], -1).any(dim=2).bool()
    return is_used.sum(dim=1).numpy(force=True), {name: x[is_used] for name, x in fields.items()}
