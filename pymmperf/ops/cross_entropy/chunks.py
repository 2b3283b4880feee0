"""The chunk loop of the fused loss, shared by every back end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pymmperf.ops.cross_entropy.components import Components
from pymmperf.ops.cross_entropy.head import Head, NoHead, gather_rows, or_zeros
from pymmperf.ops.cross_entropy.kernels import NativeSoftmax
from pymmperf.ops.cross_entropy.objective import SUM_EXP, Objective
from pymmperf.ops.cross_entropy.record import TokenRecord
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.shards import VocabularyShard, combine_statistics, statistics_of_nothing

# The gathered hidden state and its gradient, each in up to three dtypes.
_COPIES_PER_HIDDEN_ROW = 5
# By this length, reading the weight once a chunk is a negligible part of the work.
_MAX_ROWS = 16384
# An accelerator multiplies in tiles of up to this many rows, and a partly filled tile costs as much as a full one.
_PRODUCT_TILE_ROWS = 256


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
    class_weights: Tensor | None = None,
    record: TokenRecord | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The loss, and the `wanted` gradients of hidden, weight and bias for the loss's gradient `grad_output` (or 1).

    With no `weight`, `hidden` is the logits.
    """
    parts, columns = Components(hidden, settings), logit_columns(hidden, weight)
    first, vocabulary = (0, columns) if shard is None else (shard.start, shard.vocabulary)
    workspace, objective = parts.workspace, Objective(settings, vocabulary, class_weights)
    head = NoHead(hidden.dtype) if weight is None else parts.head(weight, bias)
    kernels = parts.softmax(None if class_weights is None else class_weights[first : first + columns])
    max_rows = (
        shard.max_chunk_rows if shard else max_chunk_rows(hidden, weight, labels.numel(), settings, class_weights)
    )
    wants_hidden, wants_weight, wants_bias = wanted
    hidden_gradient = workspace.allocate(hidden.shape, hidden.dtype).zero_() if wants_hidden else None
    # In one pass the logits' gradient lacks a factor in each row, which the much smaller operands then get.
    native = kernels.kernels if isinstance(kernels, NativeSoftmax) else None
    one_pass, scale_rows_ = (native.unnormalized_gradient_, native.scale_rows_) if native else (None, None)
    options = settings.label_smoothing, settings.z_loss, settings.softcap, settings.temperature != 1, wants_bias, shard
    if (
        any(options)
        or record
        or class_weights is not None
        or weight is None
        or head.dtype != torch.bfloat16
        or not any(wanted)
    ):
        one_pass = scale_rows_ = None
    tokens = parts.tokens(labels, token_weights, class_weights, vocabulary)
    chunk_count = max(1, -(-tokens.count // max_rows))  # The fewest: each chunk reads the whole weight twice.
    chunk_rows = max(1, -(-tokens.count // chunk_count))
    if not hidden.is_cpu and (in_whole_tiles := chunk_rows + -chunk_rows % _PRODUCT_TILE_ROWS) <= max_rows:
        chunk_rows = in_whole_tiles
    per_token = settings.reduction == "none"
    loss = hidden.new_zeros(labels.shape if per_token else (chunk_count,), dtype=parts.dtype)

    for chunk, rows in enumerate(tokens.chunks(chunk_rows)):
        if columns:  # First, so that the device has work while the host queues the small steps.
            states = head.as_operand("states", gather_rows(hidden, rows, workspace))
            logits = head.logits(states)
        row_labels, row_weights = tokens.labels(rows), tokens.shares(rows, settings.reduction)
        own_labels = row_labels - first if first else row_labels
        if record:
            record.read_logits(logits if columns else None, own_labels)
        if columns:
            statistics = (one_pass or kernels.statistics)(logits, own_labels)
        else:
            statistics = statistics_of_nothing(len(rows), settings.with_entropy, loss)
        if shard is not None:
            statistics = combine_statistics(by_shard := shard.gather(statistics))
            if record:
                record.top_of_all_shards(by_shard, shard)
        if record:
            record.add(rows, statistics, vocabulary)
        losses = row_weights * objective.losses(statistics, row_labels)
        if per_token:
            loss.view(-1).index_copy_(0, rows, losses)
        else:
            loss[chunk] = losses.sum()
        if not any(wanted) or not columns:
            continue

        if grad_output is not None:
            row_weights = row_weights * (grad_output.take(rows) if per_token else grad_output)
        if scale_rows_:
            row_factors = row_weights / statistics[:, SUM_EXP]
            scale_rows_(states, row_factors)
        else:
            kernels.gradient_(logits, own_labels, objective.factors(statistics, row_labels, row_weights))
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
        or_zeros(head.weight_gradient, weight) if wants_weight else None,
        or_zeros(head.bias_gradient, bias) if wants_bias and bias is not None else None,
    ]


def logit_columns(hidden: Tensor, weight: Tensor | None) -> int:
    return hidden.shape[-1] if weight is None else len(weight)


def max_chunk_rows(
    hidden: Tensor, weight: Tensor | None, tokens: int, settings: Settings, class_weights: Tensor | None = None
) -> int:
    """How many of up to `tokens` fit the budget at once. It depends on the back end, the CPU and the weight."""
    parts = Components(hidden, settings)
    head = NoHead(hidden.dtype) if weight is None else parts.head(weight, None)
    columns, width = logit_columns(hidden, weight), 0 if weight is None else hidden.shape[-1]
    budget, sum_bytes = settings.workspace_bytes, parts.dtype.itemsize
    if (logit_bytes := columns * sum_bytes) > budget:
        raise ValueError(f"workspace_bytes={budget} is less than the {logit_bytes} bytes of one token's logits")
    row_bytes = columns * (head.dtype.itemsize + parts.softmax(class_weights).scratch_bytes_per_logit(head.dtype))
    row_bytes += sum_bytes * width * _COPIES_PER_HIDDEN_ROW + parts.bytes_per_row
    return min(_MAX_ROWS, max(1, parts.free_bytes(tokens, head.tile_bytes) // row_bytes))
