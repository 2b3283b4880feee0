"""The loss as one opaque operator, and its two schedules for gradients.

A scalar loss makes its gradients during the forward pass (three matrix products), and backward only scales them
and hands them over. Per-token losses, fp16 (whose loss scale arrives only in backward) and a second backward
pass run the chunk loop again (four products).
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor

from pymmperf.backend.flag import device_kernels
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.ops.checks import HOST_WORK_TAGS, has_tangent
from pymmperf.ops.cross_entropy.chunks import Settings, run_chunks
from pymmperf.ops.cross_entropy.shards import VocabularyShard
from pymmperf.ops.cross_entropy.small import is_small, small_loss

_Run = Callable[..., tuple[Tensor, ...]]

# An Ascend A2 multiplies 16-bit values by an fp32 tensor through two fp32 copies, so gradients are scaled in tiles.
_BYTES_PER_SCALED_ELEMENT = 16
_MAX_SCALED_ELEMENTS = 1 << 23


def _in_chunks(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    grad_output: Tensor | None,
    wanted: Sequence[bool],
    *settings: Any,
    shard: VocabularyShard | None = None,
) -> tuple[Tensor, ...]:
    """The loss, and the gradients of hidden, weight and bias. An operator cannot return None, so those that are
    not `wanted` are empty."""
    inputs = hidden, weight, bias, labels, token_weights, grad_output
    loss, gradients = run_chunks(*inputs, wanted, Settings(*settings), shard)
    return loss, *[hidden.new_empty(0) if gradient is None else gradient for gradient in gradients]


def _implementation(*inputs: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, labels, _, _, _, *settings = inputs
    if (bias is None or bias.dim() == 1) and is_small(hidden, weight, labels, Settings(*settings)):
        with suppress(IndexError):  # The chunk loop says where the bad label is.
            return small_loss(*inputs)
    return _in_chunks(*inputs)


def _fake(*inputs: Any) -> tuple[Tensor, ...]:
    hidden, weight, bias, labels, _, _, wanted, *rest = inputs
    settings = Settings(*rest)
    loss = hidden.new_empty(
        labels.shape if settings.reduction == "none" else (), dtype=accumulation_dtype(hidden.dtype)
    )
    operands = zip((hidden, weight, bias), wanted, strict=True)
    return loss, *[tensor.new_empty(tensor.shape) if want else hidden.new_empty(0) for tensor, want in operands]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...], recompute: _Run) -> None:
    # Saved like any activation, so that checkpointing and offloading can free the gradients too.
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.ready, ctx.settings, ctx.recompute = inputs[6], inputs[7:], recompute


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


def _gradients(ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
    """Of hidden, weight and bias."""
    needed, saved = list(ctx.needs_input_grad[:3]), ctx.saved_tensors
    inputs, gradients = saved[:5], saved[5:]
    with torch.no_grad():
        if any(need and not ready for need, ready in zip(needed, ctx.ready, strict=True)):
            gradients = ctx.recompute(*inputs, grad_output, needed, *ctx.settings)[1:]
        elif type(grad_output) is not Tensor:  # Being traced: the compiler decides which buffers to reuse.
            gradients = [gradient * grad_output for gradient in gradients]
        else:
            # Autograd adopts these aliases as `.grad` without a copy, so a second backward has to recompute.
            gradients, ctx.ready = [gradient.data for gradient in gradients], [False] * 3
            _scale_(list(compress(gradients, needed)), grad_output, Settings(*ctx.settings))
    if torch.is_grad_enabled():
        gradients = [_FirstDerivativeOnly.apply(gradient, grad_output, *inputs[:3]) for gradient in gradients]
    return [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _remember(ctx, inputs, output, _operator)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = [None] * 3 if grad_output is None else _gradients(ctx, grad_output)
    return *gradients, *[None] * (4 + len(ctx.settings))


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
_NAME = "pymmperf::linear_cross_entropy"
torch.library.define(
    _NAME,
    "(Tensor hidden, Tensor? weight, Tensor? bias, Tensor labels, Tensor? token_weights, "
    "Tensor? grad_output, bool[] wanted, str reduction, int ignore_index, float label_smoothing, float z_loss, "
    "float softcap, int workspace_bytes, ScalarType operand_dtype, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=HOST_WORK_TAGS,
)
torch.library.impl(_NAME, "default", _implementation)
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_setup_context)
_operator = torch.ops.pymmperf.linear_cross_entropy.default


class _ShardedLoss(torch.autograd.Function):
    """The operator with one more input, which no schema can carry."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, bias: Any, work: tuple[_Run, tuple[Any, ...]]) -> Tensor:
        run, inputs = work
        output = run(*inputs)
        _remember(ctx, inputs, output, run)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad_output), None


def differentiable_loss(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    settings: Settings,
    shard: VocabularyShard | None = None,
) -> Tensor:
    """Of checked arguments. With no `weight`, `hidden` is the logits."""
    operands = (hidden, weight, bias)
    if any(tensor is not None and has_tangent(tensor) for tensor in (*operands, token_weights)):
        raise NotImplementedError("linear_cross_entropy does not support forward-mode differentiation")
    dtypes = [settings.operand_dtype, *[tensor.dtype for tensor in operands if tensor is not None]]
    in_forward = torch.is_grad_enabled() and settings.reduction != "none" and torch.float16 not in dtypes
    wanted = [in_forward and tensor is not None and tensor.requires_grad for tensor in operands]
    inputs = hidden, weight, bias, labels, token_weights, None, wanted, *settings
    if shard is None:
        return _operator(*inputs)[0]
    return _ShardedLoss.apply(*operands, (partial(_in_chunks, shard=shard), inputs))
