"""Which heads are a plain product, and running other code in their place."""

import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import is_tp_plan_forward
from pymmperf.ops.cross_entropy.arguments import is_dtensor


def why_not_plain_head(head: nn.Module | None, *, may_be_sharded: bool = False) -> str | None:
    """Why the head is not a plain product; None if it is. With `may_be_sharded`, column-wise TP counts as one."""
    if head is None:
        return "the model has no language-model head"
    own_forward = vars(head).get("forward")
    is_replaced = own_forward is not None and not (may_be_sharded and _is_columnwise_forward(own_forward))
    if type(head).forward is not nn.Linear.forward or is_replaced:
        return f"the head, a {type(head).__module__}.{type(head).__name__}, has a forward of its own"
    weight = head._parameters.get("weight")
    if weight is not None and type(weight) not in (nn.Parameter, Tensor) and not is_dtensor(weight):
        return f"the head's weight is a {type(weight).__name__}, which may multiply in a way of its own"
    for hook in (*head._forward_hooks.values(), *head._backward_hooks.values(), *head._backward_pre_hooks.values()):
        is_fsdp = str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
        if not is_fsdp and not (may_be_sharded and _is_columnwise_hook(hook)):
            return "the head has hooks that expect logits"
    return None


def warn_unfused(reason: str) -> None:
    warnings.warn(f"pymmperf leaves the loss unfused: {reason}.", RuntimeWarning, stacklevel=3)


def replace_head(call: ExitStack, head: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    """Until `call` ends, `forward` runs inside the head's own call, because only there has FSDP2 gathered its weight.

    It should return the loss itself: FSDP2 hooks its backward pass on what a module returns.
    """
    call.enter_context(Override(head, "forward", forward))
    hooks = OrderedDict((key, hook) for key, hook in head._forward_hooks.items() if not _is_columnwise_hook(hook))
    if len(hooks) < len(head._forward_hooks):
        call.enter_context(Override(head, "_forward_hooks", hooks))


def _captured(function: Any, name: str) -> Any:
    return inspect.getclosurevars(function).nonlocals.get(name) if inspect.isfunction(function) else None


def _is_columnwise_hook(hook: Any) -> bool:
    """Whether it only lays out the logits of torch's `ColwiseParallel`."""
    if getattr(hook, "__module__", None) != "torch.distributed.tensor._api":
        return False
    lay_out = getattr(_captured(hook, "output_fn"), "func", None)
    return getattr(lay_out, "__qualname__", None) == "ColwiseParallel._prepare_output_fn"


def _is_columnwise_forward(forward: Any) -> bool:
    """Whether it is transformers' column-wise wrapper, straight around a linear layer that gets whole rows."""
    if not is_tp_plan_forward(forward):
        return False
    style, wrapped = _captured(forward, "self"), _captured(forward, "original_forward")
    is_linear = getattr(wrapped, "__func__", None) is nn.Linear.forward
    return is_linear and type(style).__name__ == "ColwiseParallel" and style.input_layouts.is_replicate()
