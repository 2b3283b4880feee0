"""Which heads are a plain product, and running other code in their place."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.eager import profiled
from pymmperf._utils.overrides import Override
from pymmperf.ops.cross_entropy.arguments import is_dtensor


def why_not_plain_head(head: nn.Module | None, *, may_be_sharded: bool = False) -> str | None:
    """Why the head is not a plain product; None if it is. With `may_be_sharded`, column-wise TP counts as one."""
    if head is None:
        return "the model has no language-model head"
    own_forward = vars(head).get("forward")
    is_replaced = own_forward is not None and not (may_be_sharded and versions.is_columnwise_forward(own_forward))
    if type(head).forward is not nn.Linear.forward or is_replaced:
        return f"the head, a {type(head).__module__}.{type(head).__name__}, has a forward of its own"
    weight = dict(head.named_parameters(recurse=False)).get("weight")
    if weight is not None and type(weight) not in (nn.Parameter, Tensor) and not is_dtensor(weight):
        return f"the head's weight is a {type(weight).__name__}, which may multiply in a way of its own"
    for hook in versions.output_hooks(head):
        if not versions.is_fsdp_hook(hook) and not (may_be_sharded and versions.is_columnwise_hook(hook)):
            return "the head has hooks that expect logits"
    return None


def warn_unfused(reason: str) -> None:
    warnings.warn(f"pymmperf leaves the loss unfused: {reason}.", RuntimeWarning, stacklevel=3)


def replace_head(call: ExitStack, head: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
    """Until `call` ends, `forward` runs inside the head's own call, because only there has FSDP2 gathered its weight.

    It should return the loss itself: FSDP2 hooks its backward pass on what a module returns.
    """
    call.enter_context(Override(head, "forward", forward))
    if any(map(versions.is_columnwise_hook, versions.output_hooks(head))):
        call.enter_context(versions.without_columnwise_hooks(head))


class FusedHead:
    """Until `call` ends, the model's head returns `loss_of(hidden, weight, bias=, **options)` in place of logits."""

    loss: Tensor | None = None
    """A scalar copy. FSDP2 may round what a module returns, Gemma caps it, and a change in place drops FSDP2's hook."""

    def __init__(self, call: ExitStack, model: Any, loss_of: Callable[..., Tensor], **options: Any) -> None:
        self._head, self._loss_of, self._options = model.get_output_embeddings(), loss_of, options
        replace_head(call, self._head, self._forward)

    def _forward(self, hidden: Tensor) -> Tensor:
        with profiled("loss"):
            output = self._loss_of(hidden, self._head.weight, bias=self._head.bias, **self._options)
        self.loss = output.sum()
        return output
