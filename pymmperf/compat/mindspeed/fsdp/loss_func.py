"""`mindspeed_mm.fsdp.loss.loss_func`: the loss function that the FSDP2 trainer gives the model for each batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pymmperf.compat.mindspeed._weighted_loss import fused_loss, logits_loss, mean_over, next_labels, reciprocal
from pymmperf.compat.mindspeed.chunkloss import calculate_chunk_size, workspace_for
from pymmperf.compat.mindspeed.fsdp.communication import ring_and_ulysses_groups, split_forward_gather_backward_with_cp
from pymmperf.distributed.groups import resolve_group
from pymmperf.ops.checks import as_int

__all__ = ["build_loss_func", "calculate_chunk_size", "get_loss_func_params"]

_STEP_COUNT = "avg_per_step_token_num"
_LOSS_TYPES = ("default", "per_sample_loss", "per_token_loss")


def _packed_divisors(mask: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Return [1, tokens]: the labels in each token's document, times the number of documents."""
    if len(mask) != 1 or cu_seqlens.dim() != 2 or len(cu_seqlens) != 1:
        raise ValueError(
            f"packed labels and cu_seqlens must have one row each, got {list(mask.shape)} and {list(cu_seqlens.shape)}"
        )
    # In int32, because an NPU leaves the running sums of int64 to its slow AI CPU.
    bounds, zero = cu_seqlens[0].to(mask.device, torch.int32).clamp(max=mask.shape[1]), mask.new_zeros(1).int()
    before = torch.cat([zero, mask[0].cumsum(0, dtype=torch.int32)]).index_select(0, bounds)
    divisors = torch.cat([(before[1:] - before[:-1]).float() * (len(bounds) - 1), zero + 1.0])
    ends = zero.new_zeros(mask.shape[1] + 1).index_add_(0, bounds[1:], torch.ones_like(bounds[1:]))
    return divisors.index_select(0, ends[:-1].cumsum(0, dtype=torch.int32))[None]


def _targets(labels: Tensor, loss_type: str, ignore_index: int, keywords: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return this rank's shifted labels, and what divides their losses: one number, [rows] or [1, tokens]."""
    if loss_type not in _LOSS_TYPES:
        raise NotImplementedError(f"loss_type must be one of {_LOSS_TYPES}, got {loss_type!r}")
    shifted = next_labels(labels, ignore_index)
    mask = shifted != ignore_index
    if loss_type == "default":
        divisor = mask.sum()
    elif loss_type == "per_token_loss":
        if (count := keywords.get(_STEP_COUNT)) is None:
            raise KeyError(f"per_token_loss needs {_STEP_COUNT}, which PrefetchGradAccDataLoader puts in each batch")
        divisor = mean_over(resolve_group(None), torch.as_tensor(count, device=labels.device)).reshape(())
    elif (cu_seqlens := keywords.get("cu_seqlens")) is None:
        divisor = mask.sum(1) * len(mask)
    else:
        divisor = _packed_divisors(mask, cu_seqlens)
    if any(group.size() > 1 for group in ring_and_ulysses_groups()):
        shifted = split_forward_gather_backward_with_cp(shifted, dim=1)
        divisor = split_forward_gather_backward_with_cp(divisor, dim=1) if divisor.dim() == 2 else divisor
    return shifted, divisor


def _chunk_size(rows: int, chunk_size: int | None, keywords: Mapping[str, Any]) -> int | None:
    if total := keywords.get("total_chunk_size"):
        return calculate_chunk_size(rows, total)
    return chunk_size and as_int("chunk_size", chunk_size, minimum=1)


def get_loss_func_params(
    labels: Tensor, loss_type: str, ignore_index: int = -100, chunk_size: int | None = 1024, **kwargs: Any
) -> list[dict[str, Any]]:
    """The keywords of `calculate_lm_loss` for each chunk of this rank's tokens. With no chunk size there is one."""
    shifted, divisor = _targets(labels, loss_type, ignore_index, kwargs)
    size = _chunk_size(len(labels), chunk_size, kwargs)
    chunks = shifted.split(size, dim=1) if size else [shifted]
    divisors = (
        [x.flatten() for x in divisor.split(size, dim=1)] if size and divisor.dim() == 2 else [divisor] * len(chunks)
    )
    shared = {"ignore_index": ignore_index, "reduction": "none" if loss_type == "per_sample_loss" else "sum"}
    return [
        {"shift_labels": chunk, "alpha": alpha, "chunk_size": size, **shared}
        for chunk, alpha in zip(chunks, divisors, strict=True)
    ]


def build_loss_func(
    loss_type: str, ignore_index: int = -100, chunk_size: int | None = 1024, **kwargs: Any
) -> Callable[..., Tensor]:
    """A function of `(hidden_states, head_weight, head_bias, labels=None)`, or with no chunk size one of the logits.

    The keywords are the batch, of which `labels`, `cu_seqlens`, `avg_per_step_token_num` and `total_chunk_size` count.
    """
    # The function outlives the step, so it must not hold the batch's images.
    keywords = {name: kwargs.get(name) for name in ("labels", "cu_seqlens", "total_chunk_size", _STEP_COUNT)}

    def targets(labels: Tensor | None) -> tuple[Tensor, Tensor]:
        if (labels := keywords["labels"] if labels is None else labels) is None:
            raise ValueError("labels must be given to build_loss_func, or to the function that it returns")
        shifted, divisor = _targets(labels, loss_type, ignore_index, keywords)
        return shifted, reciprocal(divisor[:, None] if divisor.dim() == 1 else divisor)

    def of_hidden_states(
        hidden_states: Tensor, head_weight: Tensor, head_bias: Tensor | None, labels: Tensor | None = None
    ) -> Tensor:
        shifted, weights = targets(labels)
        workspace = workspace_for(shifted, head_weight, _chunk_size(len(shifted), chunk_size, keywords) or 1)
        options: dict[str, Any] = {"bias": head_bias, "ignore_index": ignore_index, "workspace_bytes": workspace}
        return fused_loss(hidden_states, head_weight, shifted, weights, **options)

    def of_logits(logits: Tensor, labels: Tensor | None = None, vocab_size: int | None = None, **_: Any) -> Tensor:
        shifted, weights = targets(labels)
        if logits.shape[:-1].numel() == shifted.numel():
            logits = logits.reshape(*shifted.shape, logits.shape[-1])
        return logits_loss(logits, shifted, weights, ignore_index=ignore_index)

    return of_hidden_states if chunk_size or keywords["total_chunk_size"] else of_logits
