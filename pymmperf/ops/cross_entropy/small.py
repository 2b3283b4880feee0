"""Small problems on the CPU, which the native library does in one call rather than through the chunk loop."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pymmperf.backend.flag import native_module, requested_backend
from pymmperf.ops.checks import is_traced
from pymmperf.ops.cross_entropy.settings import Settings

# Beyond this many values in the operands and the logits, the loop's fixed cost is a small share of the time.
MAX_VALUES = 1 << 21
# A value, its gradient, and their copies in another dtype or layout.
_BYTES_PER_VALUE = 48


def is_small(hidden: Tensor, weight: Tensor | None, labels: Tensor, settings: Settings) -> bool:
    if not hidden.is_cpu or (native := native_module(settings.backend)) is None:
        return False
    return native.is_small_loss(hidden, weight, labels, min(MAX_VALUES, settings.workspace_bytes // _BYTES_PER_VALUE))


def small_loss(tensors: Sequence[Tensor | None], wanted: Sequence[bool], settings: Settings) -> tuple[Tensor, ...]:
    """Of hidden, weight, bias, labels, token_weights and grad_output. A bad label raises IndexError."""
    formula = settings.reduction, settings.ignore_index, settings.label_smoothing, settings.z_loss, settings.softcap
    return torch.ops.pymmperf_native.small_loss.default(*tensors, wanted, *formula, settings.operand_dtype)


def shortcut(hidden: Any, weight: Any, bias: Any, labels: Any, reduction: Any, *options: Any) -> Tensor | None:
    """The differentiable loss of unchecked arguments, or None if the native shortcut does not serve them.

    The `options` are ignore_index, label_smoothing and z_loss.
    """
    if is_traced(hidden) or not hidden.is_cpu or reduction not in ("mean", "sum"):
        return None
    if (native := native_module(requested_backend())) is None:
        return None
    return native.small_loss_shortcut(hidden, weight, bias, labels, reduction == "mean", *options, MAX_VALUES)
