"""`TransformersModel`'s losses. They read only `args`, so `install` can put them on the host's own class."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pymmperf.compat import _host
from pymmperf.compat.mindspeed import _known_sizes
from pymmperf.compat.mindspeed._weighted_loss import fused_loss, logits_loss, mean_over, reciprocal, sample_weights
from pymmperf.compat.mindspeed.chunkloss import calculate_chunk_size, workspace_for
from pymmperf.compat.mindspeed.communications import cp_sharding
from pymmperf.context_parallel.documents import document_bounds, shift_labels
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.loss.causal import causal_lm_loss
from pymmperf.ops.checks import check_choice, check_tensor

_STEP_COUNT = "avg_per_step_token_num"
LOSS_KEYWORDS = ("cu_seqlens", _STEP_COUNT)
_MODES = {
    "default": "micro_batch_mean",
    "per_sample_loss": "sample_mean",
    "per_token_loss": "token_sum",
    "token_loss": "token_mean",
    "square_loss": "sqrt_weighted",
}


def _loss_mode(model: Any, has_step_count: bool) -> str:
    """From `loss_cfg.loss_type` or the `calculate_*` flags. A host's class that has a `loss_type` ignores the flags."""
    own_type = getattr(model, "loss_type", None)
    chosen = [name for name in _MODES if own_type is None and _host.argument(f"calculate_{name}")]
    if (loss_type := own_type or _host.argument("mm.model.loss_cfg.loss_type")) is not None:
        check_choice("loss_cfg.loss_type", loss_type, list(_MODES))
        chosen = list(dict.fromkeys([*chosen, loss_type]))
    if loss_type == "per_token_loss" and not has_step_count:
        warnings.warn(
            f"per_token_loss was given no {_STEP_COUNT}, so the loss is a plain sum", RuntimeWarning, stacklevel=4
        )
    if len(chosen) > 1:
        raise ValueError(f"only one loss mode may be set, got {' and '.join(chosen)}")
    return _MODES[chosen[0] if chosen else "default"]


def _token_weights(mode: str, labels: Tensor, mask: Tensor, ignore_index: int, step_count: Tensor | None) -> Tensor:
    """Return the weights of unpacked rows, [rows, 1] or one number, without reading the labels on the host."""
    if mode == "micro_batch_mean":
        return reciprocal(mask.sum())
    if mode == "sample_mean":
        return sample_weights(mask)
    if mode == "token_sum":
        return mask.new_ones((), dtype=torch.float32) if step_count is None else reciprocal(step_count)
    counts = (labels != ignore_index).sum(1, keepdim=True).clamp(min=1).float()
    rows = counts ** (-0.5 if mode == "sqrt_weighted" else 0.0)
    return rows * reciprocal(mean_over(_host.group("dp"), (rows * mask).sum()))


def _loss_function(
    model: Any, labels: Tensor, ignore_index: int, is_sharded: bool, keywords: Mapping[str, Any]
) -> tuple[Callable[..., Tensor], Tensor]:
    """(a function from logits, or hidden states and a weight, to this rank's share; which tokens have a next label)"""
    check_tensor("labels", labels)
    documents, count, dp_group = keywords.get("cu_seqlens"), keywords.get(_STEP_COUNT), _host.group("dp")
    mode = _loss_mode(model, count is not None)
    bounds = document_bounds(documents, labels.shape[-1], labels.shape[:-1].numel())
    fixed: dict[str, Any] = {"mode": mode, "dp_group": dp_group, "cu_seqlens": documents, "ignore_index": ignore_index}
    fixed["gradient_scale"] = 1  # Megatron's schedule multiplies by the number of context-parallel ranks.
    if mode == "token_sum" and count is not None:
        count = torch.as_tensor(count, dtype=torch.float32)
        fixed["denominator"] = all_gather_equal(count, dp_group).mean()
    sharding = cp_sharding(labels.shape[-1], documents) if is_sharded else None
    kept = labels if sharding is None else labels[..., : sharding.length]
    shifted = shift_labels(labels, bounds, ignore_index)
    mask = shifted != ignore_index

    def share(x: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
        if sharding is not None and x.shape[:-1] == labels.shape and labels.shape[-1] not in sharding.sizes:
            # A stock model runs the whole sequence on every rank.
            x = sharding.split(x[..., : sharding.length, :], dim=-2)
        if documents is not None or labels.dim() != 2 or _known_sizes.always_checks():
            return causal_lm_loss(x, weight, kept, sharding=sharding, reshard=False, **fixed, **options)[0]
        # In the host's place, the ranks compare nothing, so that there are no more collectives than in its own code.
        own = shifted if sharding is None else sharding.split(shifted[:, : sharding.length], fill=ignore_index)
        weights = _token_weights(mode, labels, mask, ignore_index, fixed.get("denominator"))
        if weight is None:
            return logits_loss(x, own, weights, ignore_index=ignore_index, **options)
        return fused_loss(x, weight, own, weights, ignore_index=ignore_index, **options)

    return share, mask


class Losses:
    """The keyword `cu_seqlens` makes each packed document a sample. `avg_per_step_token_num` divides the token sum."""

    def compute_language_model_loss(
        self, logits: Tensor, labels: Tensor, ignore_index: int = -100, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """(loss, mask of the shifted labels), from whole logits [B, S, V] and unshifted labels."""
        loss, mask = _loss_function(self, labels, ignore_index, False, kwargs)
        return loss(logits), mask

    def compute_language_model_loss_cp(
        self, logits: Tensor, labels: Tensor, ignore_index: int = -100, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """(this rank's share of the loss, labels in the whole sequence), from its shard of the logits."""
        share, mask = _loss_function(self, labels, ignore_index, True, kwargs)
        return share(logits), mask.sum()

    def build_loss_ctx(
        self, labels: Tensor, ignore_index: int = -100, chunk_size: int | None = 1024, **kwargs: Any
    ) -> tuple[Callable[..., Tensor], Tensor]:
        """(a function of `(hidden_states, head_weight, head_bias)`, mask); with no `chunk_size`, one of the logits.

        The keyword `total_size` sets the chunk size from the batch size instead.
        """
        share, mask = _loss_function(self, labels, ignore_index, True, kwargs)
        size = calculate_chunk_size(len(labels), kwargs["total_size"]) if kwargs.get("total_size") else chunk_size

        def fused(
            hidden_states: Tensor, head_weight: Tensor | None, head_bias: Tensor | None = None, **options: Any
        ) -> Tensor:
            workspace = None if head_weight is None else workspace_for(hidden_states, head_weight, size or 1)
            return share(hidden_states, head_weight, bias=head_bias, workspace_bytes=workspace, **options)

        return fused if size else share, mask


TransformersModel = Losses
"""The name under which `install` looks for the methods."""
