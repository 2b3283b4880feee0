"""The LM head and its cross-entropy as one op that never holds the full logits."""

import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.ops.checks import as_float, as_int, check_tensor, same_shape
from pymmperf.ops.cross_entropy.autograd import differentiable_loss
from pymmperf.ops.cross_entropy.chunks import Settings

DEFAULT_WORKSPACE_BYTES = 256 << 20

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T + bias`, computed a chunk of tokens at a time.

    Ignored tokens are dropped before the matrix products, and only the gradients that are needed are made.
    It follows autocast, and runs under torch.compile and activation checkpointing. Under FSDP2, call it where
    `weight` is unsharded: inside the forward of the module that owns it. It has no second derivative.

    Args:
        hidden: [..., H].
        weight: [V, H].
        labels: [...], already shifted. Each is in [0, V) or equals `ignore_index`.
        bias: [V].
        token_weights: [...], a constant weight w for each token (default 1).
        reduction: "sum" is the sum of w * loss. "mean" divides that by the sum of w over labelled tokens, and is
            0 where that sum is 0. "none" is w * loss, shaped like `labels`.
        label_smoothing: as in `torch.nn.functional.cross_entropy`.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        softcap: first replaces the logits by `softcap * tanh(logits / softcap)`.
        workspace_bytes: bounds the memory used beyond the inputs, their gradients and, for a 16-bit weight, an
            fp32 accumulator of its size.

    Returns:
        The loss in fp32, or in fp64 for fp64 inputs.
    """
    _check_shapes(hidden, weight, labels, bias, token_weights)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= (label_smoothing := as_float("label_smoothing", label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
    if (z_loss := as_float("z_loss", z_loss)) < 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")
    if softcap is not None and not 1e-30 < (softcap := as_float("softcap", softcap)) < 1e30:
        raise ValueError(f"softcap must be None or between 1e-30 and 1e30, got {softcap}")
    settings = Settings(
        reduction,
        as_int("ignore_index", ignore_index),
        label_smoothing,
        z_loss,
        0.0 if softcap is None else softcap,
        as_int("workspace_bytes", workspace_bytes, minimum=1),
        _operand_dtype(hidden, weight, bias),
        requested_backend(),
    )
    return differentiable_loss(hidden, weight, bias, labels, token_weights, settings)


def _check_shapes(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, token_weights: Tensor | None
) -> None:
    optional = {"bias": bias, "token_weights": token_weights}
    given = {"hidden": hidden, "weight": weight, "labels": labels}
    for name, tensor in (given | {name: tensor for name, tensor in optional.items() if tensor is not None}).items():
        check_tensor(name, tensor)
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"{name} is a DTensor; pass the whole tensor, as it is inside its FSDP2 module's forward")
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(f"weight must be [vocabulary > 0, width], got shape {list(weight.shape)}")
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(f"hidden has shape {list(hidden.shape)}, but weight has width {weight.shape[1]}")
    if not same_shape(labels.shape, hidden.shape[:-1]):
        raise ValueError(f"labels has shape {list(labels.shape)}, but hidden has shape {list(hidden.shape)}")
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"labels must be int64, int32, int16, int8 or uint8, got {labels.dtype}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {list(bias.shape)}, but weight has {weight.shape[0]} rows")
    if token_weights is not None:
        if not same_shape(token_weights.shape, labels.shape):
            raise ValueError(
                f"token_weights has shape {list(token_weights.shape)}, but labels has {list(labels.shape)}"
            )
        if token_weights.is_complex():
            raise TypeError(f"token_weights must be real, got {token_weights.dtype}")
        if token_weights.requires_grad and torch.is_grad_enabled():
            raise ValueError("token_weights must not require a gradient; use reduction='none' and weight the result")


def _operand_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The dtype that `torch.nn.functional.linear` would round its operands to."""
    device_type = hidden.device.type
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)

    def after_autocast(tensor: Tensor) -> torch.dtype:
        return torch.get_autocast_dtype(device_type) if autocast and tensor.dtype != torch.float64 else tensor.dtype

    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} must be fp32, bf16, fp16 or fp64, got {tensor.dtype}")
        if after_autocast(tensor) != after_autocast(hidden):
            raise TypeError(f"{name} is {tensor.dtype}, but hidden is {hidden.dtype}")
    return after_autocast(hidden)
