"""Checking the arguments of the fused loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.backend.kernels import FLOATS
from pymmperf.ops.checks import MAX_TOKENS, as_float, as_int, check_tensor, holds, same_shape
from pymmperf.ops.cross_entropy import default_workspace_bytes
from pymmperf.ops.cross_entropy.settings import Settings

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Options(NamedTuple):
    """A caller's keywords, not yet checked, so that ranks can check them inside a metadata block."""

    reduction: str
    ignore_index: int
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float | None = None
    workspace_bytes: int | None = None
    temperature: float = 1.0
    low_memory: bool = False
    return_entropy: bool = False
    return_metrics: bool = False


def checked_settings(hidden: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Settings:
    reduction, softcap, workspace_bytes = options.reduction, options.softcap, options.workspace_bytes
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    if not 0 <= (label_smoothing := as_float("label_smoothing", options.label_smoothing)) <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1], got {label_smoothing}")
    if (z_loss := as_float("z_loss", options.z_loss)) < 0:
        raise ValueError(f"z_loss must not be negative, got {z_loss}")
    if softcap is not None and not 1e-30 < (softcap := as_float("softcap", softcap)) < 1e30:
        raise ValueError(f"softcap must be None or between 1e-30 and 1e30, got {softcap}")
    if workspace_bytes is None:
        workspace_bytes = default_workspace_bytes(hidden.device)
    dtype, temperature = _operand_dtype(hidden, weight, bias), checked_temperature(options.temperature)
    if dtype == torch.float16 and temperature < 0.01:
        raise ValueError(f"float16 logits could overflow at a temperature under 0.01, got {temperature}; use bfloat16")
    return Settings(
        reduction,
        as_int("ignore_index", options.ignore_index),
        label_smoothing,
        z_loss,
        0.0 if softcap is None else softcap,
        as_int("workspace_bytes", workspace_bytes, minimum=1),
        dtype,
        requested_backend(),
        temperature,
        weight is not None and (bool(options.low_memory) or reduction == "none"),
        bool(options.return_entropy or options.return_metrics),
        bool(options.return_metrics),
    )


def checked_temperature(temperature: float) -> float:
    if not 1e-6 <= (temperature := as_float("temperature", temperature)) <= 1e6:
        raise ValueError(f"temperature must be positive and finite, from 1e-6 to 1e6, got {temperature}")
    return temperature


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")  # Importing the class takes a second.


def _check_beside(hidden: Tensor, name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if is_dtensor(tensor):
        raise TypeError(f"{name} is a DTensor, which only the operands of a vocabulary-sharded head may be")
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, is_shard: bool = False) -> None:
    """A shard of the vocabulary may be empty."""
    _check_beside(hidden, "hidden", hidden)
    _check_beside(hidden, "weight", weight)
    if weight.dim() != 2 or (weight.shape[0] == 0 and not is_shard):
        raise ValueError(f"weight must be [vocabulary > 0, width], got shape {list(weight.shape)}")
    if bias is not None:
        _check_beside(hidden, "bias", bias)
        if bias.dim() > 2 or bias.shape[:1] != weight.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but weight has {weight.shape[0]} rows")
    rank = bias.shape[1] if bias is not None and bias.dim() == 2 else 0
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1] + rank:
        more = f", and bias has shape {[weight.shape[0], rank]}" if rank else ""
        raise ValueError(f"hidden has shape {list(hidden.shape)}, but weight has width {weight.shape[1]}{more}")


def check_label_dtype(labels: Tensor) -> None:
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"labels must be int64, int32, int16, int8 or uint8, got {labels.dtype}")


def check_tokens(hidden: Tensor, labels: Tensor, token_weights: Tensor | None) -> None:
    _check_beside(hidden, "labels", labels)
    if not same_shape(labels.shape, hidden.shape[:-1]):
        raise ValueError(f"labels has shape {list(labels.shape)}, but hidden has shape {list(hidden.shape)}")
    check_label_dtype(labels)
    if not holds(labels.numel() <= MAX_TOKENS):
        raise ValueError(f"labels has {labels.numel()} tokens, more than the limit of {MAX_TOKENS}")
    if token_weights is None:
        return
    _check_beside(hidden, "token_weights", token_weights)
    if not same_shape(token_weights.shape, labels.shape):
        raise ValueError(f"token_weights has shape {list(token_weights.shape)}, but labels has {list(labels.shape)}")
    if token_weights.is_complex():
        raise TypeError(f"token_weights must be real, got {token_weights.dtype}")
    if token_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("token_weights must not require a gradient; use reduction='none' and weight the result")


def check_class_weights(hidden: Tensor, class_weights: Tensor | None, vocabulary: int | None) -> None:
    """A shard checks the length later, when it knows the `vocabulary`."""
    if class_weights is None:
        return
    _check_beside(hidden, "class_weights", class_weights)
    if class_weights.dtype not in FLOATS:
        raise TypeError(f"class_weights must be fp32, bf16, fp16 or fp64, got {class_weights.dtype}")
    if vocabulary is not None and class_weights.shape != (vocabulary,):
        raise ValueError(f"class_weights has shape {list(class_weights.shape)}, but the vocabulary is {vocabulary}")
    if class_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weights must not require a gradient")


def _operand_dtype(hidden: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """The dtype that `torch.nn.functional.linear` would round its operands to. Logits are left as they are."""
    device_type = hidden.device.type
    autocast = weight is not None and device_type != "meta" and torch.is_autocast_enabled(device_type)

    def after_autocast(tensor: Tensor) -> torch.dtype:
        return torch.get_autocast_dtype(device_type) if autocast and tensor.dtype != torch.float64 else tensor.dtype

    for name, tensor in (("logits" if weight is None else "hidden", hidden), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} must be fp32, bf16, fp16 or fp64, got {tensor.dtype}")
        if after_autocast(tensor) != after_autocast(hidden):
            raise TypeError(f"{name} is {tensor.dtype}, but hidden is {hidden.dtype}")
    if weight is not None and device_type == "npu" and after_autocast(hidden) == torch.float64:
        raise TypeError("an NPU has no fp64 matrix product, so hidden and weight must be fp32, bf16 or fp16")
    return after_autocast(hidden)
