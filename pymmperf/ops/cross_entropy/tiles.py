"""The low-memory backward pass. It walks the vocabulary in tiles, with the statistics that the forward pass kept.

A tile of the head's gradient is final after one product over all tokens, so it needs no fp32 copy. The gradient of the
hidden states is the one summed in fp32. If not even that fits the budget, the tokens go in groups, and a 16-bit
head's gradient takes a walk of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.ops.cross_entropy.components import Components
from pymmperf.ops.cross_entropy.head import Head, gather_rows, or_zeros
from pymmperf.ops.cross_entropy.kernels import label_columns
from pymmperf.ops.cross_entropy.objective import TARGET_LOGIT, Objective
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.shards import VocabularyShard

# A tile of logits this large mostly stays in the CPU's cache from its product to the two that read it.
_CPU_TILE_LOGITS = 1 << 22
_MIN_CPU_TILE_COLUMNS = 1024
_TILE_ALIGNMENT = 256


class _Group(NamedTuple):
    states: Tensor
    labels: Tensor
    factors: Tensor
    label_logits: Tensor


def gradients_by_tiles(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    class_weights: Tensor | None,
    statistics: Tensor,
    grad_output: Tensor,
    grad_entropy: Tensor | None,
    wanted: Sequence[bool],
    settings: Settings,
    shard: VocabularyShard | None = None,
) -> list[Tensor | None]:
    """The `wanted` gradients of hidden, weight and bias. `statistics` are those of a `TokenRecord`."""
    wants_hidden, wants_weight, wants_bias = wanted
    first, vocabulary = (0, len(weight)) if shard is None else (shard.start, shard.vocabulary)
    parts = Components(hidden, settings._replace(with_entropy=grad_entropy is not None))
    workspace, objective = parts.workspace, Objective(settings, vocabulary, class_weights)
    hidden_gradient = workspace.allocate(hidden.shape, hidden.dtype).zero_() if wants_hidden else None
    weight_gradient = workspace.allocate(weight.shape, weight.dtype) if wants_weight else None
    tokens = parts.tokens(labels, token_weights, class_weights, vocabulary)
    group_rows, tile_columns = _sizes(parts, hidden, weight, class_weights, tokens.count, labels.numel())
    groups = list(tokens.chunks(group_rows)) if len(weight) else []
    spans = [slice(start, start + tile_columns) for start in range(0, len(weight), tile_columns)]
    heads = [parts.head(weight[span], _part(bias, span), _part(weight_gradient, span)) for span in spans]
    own_class_weights = _part(class_weights, slice(first, first + len(weight)))

    def load(rows: Tensor) -> _Group:
        kept, row_labels = statistics.index_select(0, rows), tokens.labels(rows)
        grad_losses = tokens.shares(rows, settings.reduction)
        grad_losses = grad_losses * (grad_output.take(rows) if settings.reduction == "none" else grad_output)
        of_entropy = None if grad_entropy is None else grad_entropy.take(rows)
        factors = objective.factors(kept, row_labels, grad_losses, of_entropy)
        states = heads[0].as_operand("states", gather_rows(hidden, rows, workspace))
        return _Group(states, row_labels - first, factors, kept[:, TARGET_LOGIT, None].to(states.dtype))

    def logit_gradient(group: _Group, head: Head, span: slice) -> Tensor:
        logits, tile_labels = head.logits(group.states), group.labels - span.start
        # A product of another shape may round otherwise, and at the label of a confident token that decides the result.
        columns, is_here = label_columns(tile_labels, logits.shape[1])
        logits.scatter_(1, columns, torch.where(is_here, group.label_logits, logits.gather(1, columns)))
        parts.softmax(_part(own_class_weights, span)).recomputed_gradient_(logits, tile_labels, group.factors)
        return logits

    in_one_walk = len(groups) == 1 or weight.dtype == parts.dtype
    for rows in groups if wants_hidden or wants_bias or in_one_walk else []:
        group = load(rows)
        total = workspace.buffer("hidden sum", group.states.shape, parts.dtype) if wants_hidden else None
        for head, span in zip(heads, spans, strict=True):
            gradient = logit_gradient(group, head, span)
            if total is not None:
                head.add_hidden_gradient(total, gradient, overwrite=span.start == 0)
            if wants_weight and in_one_walk:
                head.add_weight_gradient(gradient, group.states, is_last=rows is groups[-1])
            if wants_bias:
                head.add_bias_gradient(gradient, group.states)
        if hidden_gradient is not None and total is not None:
            of_rows = workspace.cast("states", total, hidden.dtype)
            hidden_gradient.view(labels.numel(), hidden.shape[-1]).index_copy_(0, rows, of_rows)
    for head, span in zip(heads, spans, strict=True) if wants_weight and not in_one_walk else []:
        for rows in groups:
            group = load(rows)
            head.add_weight_gradient(logit_gradient(group, head, span), group.states, is_last=rows is groups[-1])

    if weight_gradient is not None and not groups:
        weight_gradient.zero_()
    if shard is not None and hidden_gradient is not None and tokens.count:
        shard.sum_(hidden_gradient)
    if not wants_bias or bias is None:
        return [hidden_gradient, weight_gradient, None]
    of_tiles = [head.bias_gradient for head in heads if head.bias_gradient is not None]
    return [hidden_gradient, weight_gradient, or_zeros(torch.cat(of_tiles) if of_tiles else None, bias)]


def _part(tensor: Tensor | None, span: slice) -> Tensor | None:
    return None if tensor is None else tensor[span]


def _sizes(
    parts: Components, hidden: Tensor, weight: Tensor, class_weights: Tensor | None, counted: int, tokens: int
) -> tuple[int, int]:
    """Return the tokens in a group and the classes in a tile. A group's rows may take two thirds of the budget."""
    head, sum_bytes = parts.head(weight, None), parts.dtype.itemsize
    free = parts.free_bytes(tokens, head.tile_bytes)
    row_bytes = hidden.shape[-1] * head.bytes_per_summed_state(hidden.dtype) + parts.bytes_per_row
    group_count = max(1, -(-counted // max(1, free * 2 // 3 // row_bytes)))
    rows = max(1, -(-counted // group_count))
    column_bytes = rows * (head.dtype.itemsize + parts.softmax(class_weights).scratch_bytes_per_logit(head.dtype))
    # A tile's gradient is summed over the groups. A CPU's 16-bit product also stages its result in fp32.
    column_bytes += weight.shape[1] * sum_bytes * ((group_count > 1) + (hidden.is_cpu and head.dtype.itemsize == 2))
    columns = max(1, (free - rows * row_bytes) // column_bytes)
    if hidden.is_cpu:
        columns = min(columns, max(_MIN_CPU_TILE_COLUMNS, _CPU_TILE_LOGITS // rows))
    return rows, columns - columns % _TILE_ALIGNMENT or columns
