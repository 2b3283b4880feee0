"""The chunk loop of the fused loss, shared by every back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pymmperf.backend.flag import device_kernels
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.cross_entropy.head import Head, LowRankHead, NoHead
from pymmperf.ops.cross_entropy.kernels import FallbackSoftmax, NativeSoftmax, Softmax
from pymmperf.ops.cross_entropy.shards import VocabularyShard, combine_statistics, statistics_of_nothing
from pymmperf.ops.cross_entropy.tokens import CountedTokens, counting_bytes, unravel
from pymmperf.ops.cross_entropy.workspace import Workspace

# Statistics, factors, indices and losses, with their temporaries.
_VALUES_PER_ROW = 48
# The gathered hidden state and its gradient, each in up to three dtypes.
_COPIES_PER_HIDDEN_ROW = 5
# By this length, reading the weight once a chunk is a negligible part of the work.
_MAX_ROWS = 16384
# An accelerator multiplies in tiles of up to this many rows, and a partly filled tile costs as much as a full one.
_PRODUCT_TILE_ROWS = 256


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
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    grad_output: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the `wanted` gradients of hidden, weight and bias for the loss's gradient `grad_output` (or 1).

    With no `weight`, `hidden` is the logits.
    """
    dtype, columns = accumulation_dtype(settings.operand_dtype), logit_columns(hidden, weight)
    vocabulary = columns if shard is None else shard.vocabulary
    workspace, head, kernels = _make_components(hidden, weight, bias, settings)
    max_rows = max_chunk_rows(hidden, weight, labels.numel(), settings) if shard is None else shard.max_chunk_rows
    wants_hidden, wants_weight, wants_bias = wanted
    hidden_gradient = workspace.allocate(hidden.shape, hidden.dtype).zero_() if wants_hidden else None
    # In one pass the logits' gradient lacks a factor in each row, which the much smaller operands then get.
    native = kernels.kernels if isinstance(kernels, NativeSoftmax) else None
    one_pass, scale_rows_ = (native.unnormalized_gradient_, native.scale_rows_) if native else (None, None)
    has_options = settings.label_smoothing or settings.z_loss or settings.softcap or wants_bias or shard
    if has_options or weight is None or head.dtype != torch.bfloat16 or not any(wanted):
        one_pass = scale_rows_ = None
    tokens = CountedTokens(labels, token_weights, settings.ignore_index, vocabulary, dtype, _counting_budget(settings))
    chunk_count = max(1, -(-tokens.count // max_rows))  # The fewest: each chunk reads the whole weight twice.
    chunk_rows = max(1, -(-tokens.count // chunk_count))
    if not hidden.is_cpu and (in_whole_tiles := chunk_rows + -chunk_rows % _PRODUCT_TILE_ROWS) <= max_rows:
        chunk_rows = in_whole_tiles
    per_token = settings.reduction == "none"
    loss = hidden.new_zeros(labels.shape if per_token else (chunk_count,), dtype=dtype)

    for chunk, rows in enumerate(tokens.chunks(chunk_rows)):
        if columns:  # First, so that the device has work while the host queues the small steps.
            states = head.as_operand("states", _gather_rows(hidden, rows, workspace))
            logits = head.logits(states)
        row_labels, row_weights = tokens.labels(rows), tokens.weights(rows)
        if shard is not None:
            row_labels = row_labels - shard.start
        if settings.reduction == "mean":
            row_weights = torch.where(tokens.total_weight == 0, 0, row_weights / tokens.total_weight)
        if columns:
            statistics = (one_pass or kernels.statistics)(logits, row_labels)
        else:
            statistics = statistics_of_nothing(len(rows), loss)
        if shard is not None:
            statistics = combine_statistics(shard.gather(statistics))
        losses = row_weights * _row_losses(statistics, vocabulary, settings)
        if per_token:
            loss.view(-1).index_copy_(0, rows, losses)
        else:
            loss[chunk] = losses.sum()
        if not any(wanted) or not columns:
            continue

        if grad_output is not None:
            row_weights = row_weights * (grad_output.take(rows) if per_token else grad_output)
        if scale_rows_:
            row_factors = row_weights / statistics[:, 1]
            scale_rows_(states, row_factors)
        else:
            kernels.gradient_(logits, row_labels, _gradient_factors(statistics, row_weights, vocabulary, settings))
        if hidden_gradient is not None:
            of_rows = head.hidden_gradient(logits, hidden.dtype)
            if scale_rows_:
                scale_rows_(of_rows, row_factors)
            hidden_gradient.view(labels.numel(), hidden.shape[-1]).index_copy_(0, rows, of_rows)
        if wants_weight and isinstance(head, Head):
            head.add_weight_gradient(logits, states, is_last=(chunk + 1) * chunk_rows >= tokens.count)
        if wants_bias and isinstance(head, Head):
            head.add_bias_gradient(logits, states)

    loss = loss if per_token else loss.sum()
    if weight is None or not isinstance(head, Head):
        return loss, [hidden_gradient, None, None]
    if shard is not None and hidden_gradient is not None and tokens.count:
        shard.sum_(hidden_gradient)
    return loss, [
        hidden_gradient,
        _or_zeros(head.weight_gradient, weight) if wants_weight else None,
        _or_zeros(head.bias_gradient, bias) if wants_bias and bias is not None else None,
    ]


def logit_columns(hidden: Tensor, weight: Tensor | None) -> int:
    return hidden.shape[-1] if weight is None else len(weight)


def max_chunk_rows(hidden: Tensor, weight: Tensor | None, tokens: int, settings: Settings) -> int:
    """How many of up to `tokens` fit the budget at once. It depends on the back end, the CPU and the weight."""
    _, head, kernels = _make_components(hidden, weight, None, settings)
    columns, width = logit_columns(hidden, weight), 0 if weight is None else hidden.shape[-1]
    budget, sum_bytes = settings.workspace_bytes, accumulation_dtype(head.dtype).itemsize
    if (logit_bytes := columns * sum_bytes) > budget:
        raise ValueError(f"workspace_bytes={budget} is less than the {logit_bytes} bytes of one token's logits")
    row_bytes = columns * (head.dtype.itemsize + kernels.scratch_bytes_per_logit(head.dtype))
    row_bytes += sum_bytes * (width * _COPIES_PER_HIDDEN_ROW + _VALUES_PER_ROW)
    # An eighth is left to the matrix library, for its own buffers.
    free = budget - budget // 8 - head.tile_bytes - counting_bytes(tokens, _counting_budget(settings))
    return min(_MAX_ROWS, max(1, free // row_bytes))


def _counting_budget(settings: Settings) -> int:
    return settings.workspace_bytes // 16


def _make_components(
    hidden: Tensor, weight: Tensor | None, bias: Tensor | None, settings: Settings
) -> tuple[Workspace, Head | NoHead, Softmax]:
    native = device_kernels(settings.backend, hidden.device, "loss", settings.operand_dtype == torch.float64)
    workspace = Workspace(hidden.device, huge_pages=native is not None and hidden.is_cpu)
    kernels: Softmax = FallbackSoftmax(settings.softcap, workspace, has_smoothing=settings.label_smoothing > 0)
    if native:
        kernels = NativeSoftmax(settings.softcap, native)
    if weight is None:
        return workspace, NoHead(hidden.dtype), kernels
    kind: Any = LowRankHead if bias is not None and bias.dim() == 2 else Head
    return workspace, kind(weight, bias, settings.operand_dtype, workspace, settings.workspace_bytes // 8), kernels


def _or_zeros(gradient: Tensor | None, parameter: Tensor) -> Tensor:
    return parameter.new_zeros(parameter.shape) if gradient is None else gradient.to(parameter.dtype)


def _gather_rows(hidden: Tensor, rows: Tensor, workspace: Workspace) -> Tensor:
    out = workspace.buffer("states", (len(rows), hidden.shape[-1]), hidden.dtype)
    if hidden.dim() <= 2 or hidden.is_contiguous():
        return torch.index_select(torch.atleast_2d(hidden).flatten(0, -2), 0, rows, out=out)
    # Flattening a slice such as hidden[:, :-1] would copy all of it.
    coordinates = unravel(rows, hidden.shape[:-1])
    if hidden.is_cpu:
        return torch.ops.aten.index.Tensor_out(hidden, coordinates, out=out)
    return out.copy_(hidden[tuple(coordinates)])  # torch_npu would run that operator on the host.


def _row_losses(statistics: Tensor, vocabulary: int, settings: Settings) -> Tensor:
    row_max, sum_exp, target_logit, logit_total = statistics.unbind(1)
    log_total = sum_exp.log()
    # The large terms cancel first, so a confident token keeps the digits of its small loss.
    losses = (row_max - target_logit) + log_total
    if settings.label_smoothing:
        uniform_losses = (row_max - logit_total / vocabulary) + log_total
        losses = (1 - settings.label_smoothing) * losses + settings.label_smoothing * uniform_losses
    if settings.z_loss:
        losses += settings.z_loss * (row_max + log_total).square()
    return losses


def _gradient_factors(statistics: Tensor, grad_output: Tensor, vocabulary: int, settings: Settings) -> Tensor:
    row_max, sum_exp, _, _ = statistics.unbind(1)
    scale = grad_output / sum_exp
    if settings.z_loss:
        scale *= 1 + 2 * settings.z_loss * (row_max + sum_exp.log())
    smoothing = settings.label_smoothing
    return torch.stack([row_max, scale, grad_output * (smoothing / vocabulary), grad_output * (1 - smoothing)], dim=1)
