"""The loss as one opaque operator, and its schedules for gradients.

A scalar loss makes its gradients during the forward pass (three matrix products), and backward only scales them
and hands them over. fp16 (whose loss scale arrives only in backward) and a second backward pass run the chunk loop
again (four products). Per-token values and `low_memory` keep each token's statistics, and backward goes by tiles
(four).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pymmperf.backend.flag import device_kernels
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.checks import HOST_WORK_TAGS, has_tangent
from pymmperf.ops.cross_entropy import objective
from pymmperf.ops.cross_entropy.chunks import run_chunks
from pymmperf.ops.cross_entropy.record import COLUMNS, TokenRecord
from pymmperf.ops.cross_entropy.settings import SCHEMA, Settings
from pymmperf.ops.cross_entropy.shards import VocabularyShard
from pymmperf.ops.cross_entropy.small import is_small, small_loss
from pymmperf.ops.cross_entropy.tiles import gradients_by_tiles

_Run = Callable[..., tuple[Tensor, ...]]

# An Ascend A2 multiplies 16-bit values by an fp32 tensor through two fp32 copies, so gradients are scaled in tiles.
_BYTES_PER_SCALED_ELEMENT = 16
_MAX_SCALED_ELEMENTS = 1 << 23


class Results(NamedTuple):
    """An operator cannot return None, so what was not asked for is empty."""

    loss: Tensor
    entropy: Tensor
    statistics: Tensor
    """[tokens, 5], of a `TokenRecord`."""
    top_tokens: Tensor
    hidden_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor


def _or_empty(like: Tensor, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _in_chunks(*inputs: Any, shard: VocabularyShard | None = None) -> tuple[Tensor, ...]:
    hidden, weight, bias, labels, token_weights, class_weights, grad_output, wanted, *rest = inputs
    settings, tensors = Settings(*rest), (hidden, weight, bias, labels, token_weights, grad_output)
    record = TokenRecord(labels, settings) if settings.records_tokens else None
    is_plain = not (record or shard) and class_weights is None and settings.temperature == 1
    if is_plain and (bias is None or bias.dim() == 1) and is_small(hidden, weight, labels, settings):
        with suppress(IndexError):  # The chunk loop says where the bad label is.
            loss, *gradients = small_loss(tensors, wanted, settings)
            return _or_empty(hidden, [loss, None, None, None, *gradients])
    loss, made = run_chunks(*tensors, wanted, settings, shard, class_weights, record)
    if record is None:
        return _or_empty(hidden, [loss, None, None, None, *made])
    entropy = objective.entropy(record.statistics).view(labels.shape) if settings.with_entropy else None
    return _or_empty(hidden, [loss, entropy, record.statistics, record.top_tokens, *made])


def _by_tiles(*inputs: Any, shard: VocabularyShard | None = None) -> tuple[Tensor, ...]:
    *arguments, wanted = inputs[:10]
    return _or_empty(inputs[0], gradients_by_tiles(*arguments, wanted, Settings(*inputs[10:]), shard))  # type: ignore[call-arg]


def _fake_gradients(operands: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    gradients = [x.new_empty(x.shape) if want else None for x, want in zip(operands, wanted, strict=True)]
    return _or_empty(operands[0], gradients)


def _fake(*inputs: Any) -> tuple[Tensor, ...]:
    hidden, labels, settings = inputs[0], inputs[3], Settings(*inputs[8:])
    new = partial(hidden.new_empty, dtype=accumulation_dtype(settings.operand_dtype))
    values = [new(labels.shape if settings.reduction == "none" else ()), None, None, None]
    if settings.records_tokens:
        values[1:3] = new(labels.shape) if settings.with_entropy else None, new((labels.numel(), COLUMNS))
        values[3] = labels.new_empty(labels.numel() if settings.with_metrics else 0, dtype=torch.int64)
    return *_or_empty(hidden, values), *_fake_gradients(inputs[:3], inputs[7])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...], in_chunks: _Run, by_tiles: _Run) -> None:
    results, ctx.ready, ctx.settings = Results(*output), inputs[7], Settings(*inputs[8:])
    # Saved like any activation, so that checkpointing and offloading can free the gradients too.
    ctx.save_for_backward(*inputs[:6], *([results.statistics] if ctx.settings.low_memory else results[-3:]))
    ctx.in_chunks, ctx.by_tiles = in_chunks, by_tiles
    has_entropy_gradient = ctx.settings.low_memory and ctx.settings.with_entropy
    ctx.mark_non_differentiable(*output[2 if has_entropy_gradient else 1 :])
    ctx.set_materialize_grads(False)


def _scale_(gradients: list[Tensor], factor: Tensor, settings: Settings) -> None:
    if factor.is_cpu and factor.item() == 1:
        return
    kernels = device_kernels(settings.backend, factor.device, "loss")
    for gradient in gradients:
        if kernels is not None and kernels.scale_rows_ is not None:
            kernels.scale_rows_(gradient.view(1, -1), factor.view(1))
        elif gradient.is_cpu or gradient.dtype == factor.dtype:
            gradient.mul_(factor)
        else:
            size = min(_MAX_SCALED_ELEMENTS, max(1, settings.workspace_bytes // _BYTES_PER_SCALED_ELEMENT))
            for tile in gradient.view(-1).split(size):
                tile.mul_(factor.view(1))  # A factor with no dimensions would first be rounded to 16 bits.


def _gradients(ctx: Any, grad_output: Tensor | None, grad_entropy: Tensor | None) -> list[Tensor | None]:
    """Of hidden, weight and bias."""
    needed, saved = list(ctx.needs_input_grad[:3]), ctx.saved_tensors
    inputs, gradients = saved[:6], saved[6:]
    if grad_output is None:
        if grad_entropy is None:
            return [None] * 3
        grad_output = grad_entropy.new_zeros(grad_entropy.shape if ctx.settings.reduction == "none" else ())
    with torch.no_grad():
        if ctx.settings.low_memory:
            of_entropy = grad_entropy if ctx.settings.with_entropy else None
            gradients = ctx.by_tiles(*saved, grad_output, of_entropy, needed, *ctx.settings)
        elif any(need and not ready for need, ready in zip(needed, ctx.ready, strict=True)):
            plain = ctx.settings._replace(with_entropy=False, with_metrics=False)
            gradients = ctx.in_chunks(*inputs, grad_output, needed, *plain)[-3:]
        elif type(grad_output) is not Tensor:  # Being traced: the compiler decides which buffers to reuse.
            gradients = [gradient * grad_output for gradient in gradients]
        else:
            # Autograd adopts these aliases as `.grad` without a copy, so a second backward has to recompute.
            gradients, ctx.ready = [gradient.data for gradient in gradients], [False] * 3
            _scale_(list(compress(gradients, needed)), grad_output, ctx.settings)
    if torch.is_grad_enabled():
        gradients = [
            _FirstDerivativeOnly.apply(gradient, grad_output, grad_entropy, *inputs[:3]) for gradient in gradients
        ]
    return [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _remember(ctx, inputs, output, _operator, _tile_operator)


def _backward(ctx: Any, grad_output: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad_output, grad_entropy), *[None] * (5 + len(ctx.settings))


class _FirstDerivativeOnly(torch.autograd.Function):
    """`once_differentiable` raises only if grad_output requires one; otherwise a gradient penalty would
    silently become a constant."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *depends_on: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("linear_cross_entropy does not support double backward")


# Not custom_op, whose first eager call imports the whole compiler and takes seconds.
_NAME, _TILE_NAME = "pymmperf::linear_cross_entropy", "pymmperf::linear_cross_entropy_backward"
_TENSORS = "Tensor hidden, Tensor? weight, Tensor? bias, Tensor labels, Tensor? token_weights, Tensor? class_weights"
torch.library.define(
    _NAME,
    f"({_TENSORS}, Tensor? grad_output, bool[] wanted, {SCHEMA}) -> ({', '.join(['Tensor'] * len(Results._fields))})",
    tags=HOST_WORK_TAGS,
)
torch.library.impl(_NAME, "default", _in_chunks)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_setup_context)
_operator = torch.ops.pymmperf.linear_cross_entropy.default

torch.library.define(
    _TILE_NAME,
    f"({_TENSORS}, Tensor statistics, Tensor grad_output, Tensor? grad_entropy, bool[] wanted, {SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    tags=HOST_WORK_TAGS,
)
torch.library.impl(_TILE_NAME, "default", _by_tiles)
torch.library.register_fake(_TILE_NAME, lambda *inputs: _fake_gradients(inputs[:3], inputs[9]))
_tile_operator = torch.ops.pymmperf.linear_cross_entropy_backward.default


class _ShardedLoss(torch.autograd.Function):
    """The operator with one more input, which no schema can carry."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, bias: Any, work: tuple[VocabularyShard, tuple[Any, ...]]
    ) -> tuple[Tensor, ...]:
        shard, inputs = work
        output = _in_chunks(*inputs, shard=shard)
        _remember(ctx, inputs, output, partial(_in_chunks, shard=shard), partial(_by_tiles, shard=shard))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
        return *_gradients(ctx, grad_output, grad_entropy), None


def differentiable_results(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    settings: Settings,
    shard: VocabularyShard | None = None,
    class_weights: Tensor | None = None,
) -> Results:
    """Of checked arguments. With no `weight`, `hidden` is the logits. The entropy has a gradient with `low_memory`."""
    operands = (hidden, weight, bias)
    if any(tensor is not None and has_tangent(tensor) for tensor in (*operands, token_weights, class_weights)):
        raise NotImplementedError("linear_cross_entropy does not support forward-mode differentiation")
    needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]
    dtypes = [settings.operand_dtype, *[tensor.dtype for tensor in operands if tensor is not None]]
    in_forward = not settings.low_memory and settings.reduction != "none" and torch.float16 not in dtypes
    if not any(needed):
        settings = settings._replace(low_memory=False)
    if class_weights is not None:
        class_weights = class_weights.to(accumulation_dtype(settings.operand_dtype))
    wanted = [in_forward and need for need in needed]
    inputs = hidden, weight, bias, labels, token_weights, class_weights, None, wanted, *settings
    return Results(*(_operator(*inputs) if shard is None else _ShardedLoss.apply(*operands, (shard, inputs))))
