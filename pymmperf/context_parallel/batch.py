"""`shard_batch`: one rank's part of a batch."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.documents import document_positions, shift_labels
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.ops.checks import as_int, check_tensor
from pymmperf.ops.cross_entropy.arguments import check_label_dtype

_TOKEN_DIMS = {
    "input_ids": -1,
    "inputs_embeds": -2,
    "position_ids": -1,
    "shift_labels": -1,
    "token_type_ids": -1,
    "mm_token_type_ids": -1,
}


@run_eagerly
def shard_batch(
    batch: Mapping[str, Any],
    sharding: SequenceSharding,
    *,
    ignore_index: int = -100,
    pad_token_id: int = 0,
    dims: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Replace the fields of `batch` that have a value for each token by this rank's shards, with no collective.

    Those are `input_ids`, `inputs_embeds`, `position_ids`, `shift_labels`, `token_type_ids`, `mm_token_type_ids`
    and the keys of `dims`, which gives their token dimension. Other fields stay whole; so does `attention_mask`,
    since attention sees the whole sequence.

    Two things cannot be done after sharding, so they are done first. `labels` is replaced by `shift_labels`, each
    token's next label within its document. Missing `position_ids` are made, counting from 0 in each document.

    Returns:
        A new dict. Its token fields have `sharding.sizes[rank]` tokens in place of `sharding.length`.

    Raises:
        ValueError: if a field has another length, the batch's bounds are not the sharding's, or it has image or video
            grids without `position_ids`.

    Example:
        >>> ids = torch.tensor([[5, 6, 7]])
        >>> pymmperf.shard_batch({"input_ids": ids, "labels": ids}, pymmperf.SequenceSharding(3, None))["shift_labels"]
        tensor([[   6,    7, -100]])
    """
    check_sharding(sharding)
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a mapping from names to fields, got {type(batch).__name__}")
    result, dims = dict(batch), dict(dims or {})
    if missing := [name for name in dims if name not in result]:
        raise ValueError(f"dims names {missing[0]!r}, but the batch has only {list(result)}")
    ignore_index = as_int("ignore_index", ignore_index)
    _check_positions_and_bounds(result, sharding)
    labels = result.pop("labels", None)
    if labels is not None and result.get("shift_labels") is None:
        check_tensor("labels", labels)
        check_label_dtype(labels)
        sharding.check_whole("labels", labels, -1)
        bounds = sharding.bounds_over(math.prod(labels.shape[:-1]))
        result["shift_labels"] = shift_labels(labels, bounds, ignore_index)

    fills = {name: ignore_index for name in result if str(name).endswith("labels")}
    fills["input_ids"] = as_int("pad_token_id", pad_token_id)
    present = {name: dim for name, dim in (_TOKEN_DIMS | dims).items() if result.get(name) is not None}
    if not present:
        raise ValueError(f"the batch has no field to shard among {list(batch)}; name its token fields in dims")
    for name, dim in present.items():
        dim = sharding.check_whole(name, result[name], dim)
        result[name] = sharding.split(result[name], dim=dim, fill=fills.get(name, 0))

    if "position_ids" not in present:
        name, dim = next(iter(present.items()))
        positions = torch.from_numpy(document_positions(sharding.bounds_over()))
        rows = result[name].shape[:dim]
        result["position_ids"] = sharding.split(positions, dim=0).to(result[name].device).repeat(*rows, 1)
    return result


def _check_positions_and_bounds(batch: Mapping[str, Any], sharding: SequenceSharding) -> None:
    grids = [name for name in ("image_grid_thw", "video_grid_thw") if batch.get(name) is not None]
    if grids and batch.get("position_ids") is None:
        raise ValueError(
            f"the batch has {grids[0]} but no position_ids; M-RoPE positions cannot be made after sharding, "
            "so add them first, with the model's get_rope_index"
        )
    for name in (name for name in ("cu_seq_lens_q", "cu_seqlens") if batch.get(name) is not None):
        sharding.check_bounds(name, batch[name])
