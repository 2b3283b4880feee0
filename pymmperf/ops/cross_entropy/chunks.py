"""The chunk loop of the fused loss, shared by every back end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.backend.flag import native_module
from pymmperf.ops.cross_entropy.head import Head, accumulation_dtype
from pymmperf.ops.cross_entropy.kernels import FallbackKernels, Kernels, NativeKernels
from pymmperf.ops.cross_entropy.workspace import Workspace

# Indices, labels, weights and losses, with their temporaries.
_BOOKKEEPING_BYTES_PER_TOKEN = 48
# The gathered hidden state and its gradient, each in up to three dtypes.
_COPIES_PER_HIDDEN_ROW = 5


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float  # 0 for none
    workspace_bytes: int
    operand_dtype: torch.dtype
    backend: str


def run_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    upstream: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the `wanted` gradients of hidden, weight and bias for the loss's gradient `upstream` (or 1)."""
    dtype, vocabulary = accumulation_dtype(settings.operand_dtype), len(weight)
    is_native = native_module(settings.backend, hidden.device.type) is not None
    workspace = Workspace(hidden.device, huge_pages=is_native and hidden.is_cpu)
    kernels: Kernels = NativeKernels(settings.softcap) if is_native else FallbackKernels(settings.softcap, workspace)
    rows, row_labels, row_weights = _select_rows(labels, token_weights, vocabulary, dtype, settings)
    row_upstream = row_weights
    if upstream is not None:
        row_upstream = row_weights * (upstream.reshape(-1)[rows] if settings.reduction == "none" else upstream)

    head = Head(weight, bias, settings.operand_dtype, workspace, tile_bytes=settings.workspace_bytes // 8)
    chunk_rows = _chunk_rows(len(rows), labels.numel(), weight.shape, head, kernels, settings)
    losses = row_weights.new_empty(len(rows))
    wants_hidden, wants_weight, wants_bias = wanted
    hidden_gradient = workspace.allocate(hidden.shape, hidden.dtype).zero_() if wants_hidden else None

    for start in range(0, len(rows), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        states = head.as_operand("states", _gather_rows(hidden, rows[chunk], workspace))
        logits = head.logits(states)
        statistics = kernels.statistics(logits, row_labels[chunk])
        losses[chunk] = _row_losses(statistics, vocabulary, settings)
        if not any(wanted):
            continue
        factors = _gradient_factors(statistics, row_upstream[chunk], vocabulary, settings)
        kernels.gradient_(logits, row_labels[chunk], factors)
        if hidden_gradient is not None:
            by_token = hidden_gradient.view(labels.numel(), hidden.shape[-1])
            by_token.index_copy_(0, rows[chunk], head.hidden_gradient(logits, hidden.dtype))
        if wants_weight:
            head.add_weight_gradient(logits, states, is_last=chunk.stop >= len(rows))
        if wants_bias:
            head.add_bias_gradient(logits)

    losses *= row_weights
    if settings.reduction == "none":
        loss = losses.new_zeros(labels.shape)
        loss.view(-1).index_copy_(0, rows, losses)
    else:
        loss = losses.sum()
    return loss, [
        hidden_gradient,
        _or_zeros(head.weight_gradient, weight) if wants_weight else None,
        _or_zeros(head.bias_gradient, bias) if wants_bias and bias is not None else None,
    ]


def _or_zeros(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    return parameter.new_zeros(parameter.shape) if gradient is None else gradient.to(parameter.dtype)


def _select_rows(
    labels: Tensor, token_weights: Tensor | None, vocabulary: int, dtype: torch.dtype, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that count: their flat indices, their labels, and their weights after normalisation."""
    flat = labels.reshape(-1).long()
    counts = flat != settings.ignore_index
    outside = counts & ((flat < 0) | (flat >= vocabulary))
    if outside.any():
        position = outside.view(labels.shape).nonzero()[0].tolist()
        raise IndexError(
            f"labels{position} = {int(labels[tuple(position)])} is outside the vocabulary [0, {vocabulary}) "
            f"and is not ignore_index={settings.ignore_index}"
        )
    if token_weights is not None:
        counts &= token_weights.reshape(-1) != 0
    rows = counts.nonzero().squeeze(1)
    weights = torch.ones_like(rows, dtype=dtype) if token_weights is None else token_weights.reshape(-1)[rows].to(dtype)
    if settings.reduction == "mean":
        total = weights.sum()
        weights = torch.where(total == 0, 0, weights / total)
    return rows, flat[rows], weights


def _chunk_rows(
    rows: int, tokens: int, weight_shape: Sequence[int], head: Head, kernels: Kernels, settings: Settings
) -> int:
    """The fewest equal chunks that fit the budget: each chunk reads the whole weight twice."""
    vocabulary, width = weight_shape
    budget, sum_bytes = settings.workspace_bytes, accumulation_dtype(head.dtype).itemsize
    row_bytes = vocabulary * (head.dtype.itemsize + kernels.scratch_bytes_per_logit(head.dtype))
    row_bytes += width * sum_bytes * _COPIES_PER_HIDDEN_ROW + 32 * sum_bytes
    if (logit_bytes := vocabulary * sum_bytes) > budget:
        raise ValueError(f"workspace_bytes={budget} is less than the {logit_bytes} bytes of one token's logits")
    # An eighth is left to the matrix library, for its own buffers.
    free = budget - budget // 8 - head.tile_bytes - min(tokens * _BOOKKEEPING_BYTES_PER_TOKEN, budget // 2)
    chunks = -(-rows // max(1, free // row_bytes))
    return -(-rows // chunks) if chunks else 1


def _gather_rows(hidden: Tensor, rows: Tensor, workspace: Workspace) -> Tensor:
    out = workspace.buffer("states", (len(rows), hidden.shape[-1]), hidden.dtype)
    if hidden.dim() <= 2 or hidden.is_contiguous():
        return torch.index_select(torch.atleast_2d(hidden).flatten(0, -2), 0, rows, out=out)
    # Flattening a slice such as hidden[:, :-1] would copy all of it.
    index: list[Tensor] = []
    for size in reversed(hidden.shape[:-1]):
        index.insert(0, rows % size)
        rows = rows // size
    return torch.ops.aten.index.Tensor_out(hidden, index, out=out)


def _row_losses(statistics: Tensor, vocabulary: int, settings: Settings) -> Tensor:
    largest, exp_total, of_label, logit_total = statistics.unbind(1)
    log_total = exp_total.log()
    # The large terms cancel first, so a confident token keeps the digits of its small loss.
    losses = (largest - of_label) + log_total
    if settings.label_smoothing:
        uniform_losses = (largest - logit_total / vocabulary) + log_total
        losses = (1 - settings.label_smoothing) * losses + settings.label_smoothing * uniform_losses
    if settings.z_loss:
        losses += settings.z_loss * (largest + log_total).square()
    return losses


def _gradient_factors(statistics: Tensor, upstream: Tensor, vocabulary: int, settings: Settings) -> Tensor:
    largest, exp_total, _, _ = statistics.unbind(1)
    scale = upstream / exp_total
    if settings.z_loss:
        scale *= 1 + 2 * settings.z_loss * (largest + exp_total.log())
    smoothing = settings.label_smoothing
    return torch.stack([largest, scale, upstream * (smoothing / vocabulary), upstream * (1 - smoothing)], dim=1)
