"""Which heads are a plain product, with or without peft's adapters, and running other code in their place."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pymmperf._utils import versions
from pymmperf._utils.eager import profiled
from pymmperf._utils.overrides import Override
from pymmperf.ops.cross_entropy.arguments import is_dtensor


class HeadParts(NamedTuple):
    """What a call of the head runs at present."""

    linear: Any
    adapters: tuple[str, ...] = ()
    """The names of the LoRA adapters that add to its result."""


def parts_of(head: Any) -> HeadParts:
    """Follow the choices that peft makes in its `forward`."""
    if (kind := versions.peft_kind(head)) is None:
        return HeadParts(head)
    active = () if head.disable_adapters else tuple(head.active_adapters)
    if kind == "lora":
        return HeadParts(head.base_layer, () if head.merged else tuple(name for name in active if name in head.lora_A))
    has_copy = active and all(name in head.modules_to_save for name in active)
    return HeadParts(head.modules_to_save[active[0]] if has_copy else head.original_module)


def adapter_columns(head: Any) -> int:
    """Return how many columns a fused head adds to the hidden states."""
    linear, adapters = parts_of(head)
    has_bias = bool(adapters) and any(each.bias is not None for each in (linear, *(head.lora_B[x] for x in adapters)))
    return sum(head.lora_B[name].in_features for name in adapters) + has_bias


def why_not_fusable_head(head: Any) -> str | None:
    """Why `FusedHead` cannot take the head's place; None if it can."""
    linear, adapters = parts_of(head)
    if linear is head:
        return why_not_plain_head(head, may_be_sharded=True)
    if "forward" in vars(head):
        return _has_own_forward(head)
    if versions.has_peft_hook(head):
        return "the call chooses adapters by row or by position"
    if versions.peft_kind(head) == "lora" and head.disable_adapters and head.merged:
        return "the head's adapters are disabled but still merged"
    for name in adapters:
        # Before `lora_variant`, DoRA was the only kind.
        if name in getattr(head, "lora_variant", ()) or head.use_dora.get(name):
            return f"the head's adapter {name!r} is DoRA or another variant of LoRA, which does more than add a product"
    reasons = (why_not_plain_head(each) for each in (linear, *(head.lora_B[name] for name in adapters)))
    return _why_hooks_need_logits(head, False) or next(filter(None, reasons), None)


def why_not_plain_head(head: nn.Module | None, *, may_be_sharded: bool = False) -> str | None:
    """Why the head is not a plain product; None if it is. With `may_be_sharded`, column-wise TP counts as one."""
    if head is None:
        return "the model has no language-model head"
    own_forward = vars(head).get("forward")
    is_replaced = own_forward is not None and not (may_be_sharded and versions.is_columnwise_forward(own_forward))
    if type(head).forward is not nn.Linear.forward or is_replaced:
        return _has_own_forward(head)
    weight = dict(head.named_parameters(recurse=False)).get("weight")
    if weight is not None and type(weight) not in (nn.Parameter, Tensor) and not is_dtensor(weight):
        return f"the head's weight is a {type(weight).__name__}, which may multiply in a way of its own"
    return _why_hooks_need_logits(head, may_be_sharded)


def _has_own_forward(head: nn.Module) -> str:
    return f"the head, a {type(head).__module__}.{type(head).__name__}, has a forward of its own"


def _why_hooks_need_logits(head: nn.Module, may_be_sharded: bool) -> str | None:
    for hook in versions.output_hooks(head):
        gathers_weights = versions.is_fsdp_hook(hook) or versions.is_zero3_hook(hook)
        if not gathers_weights and not (may_be_sharded and versions.is_columnwise_hook(hook)):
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
    """Until `call` ends, the model's head returns `loss_of(hidden, weight, bias=, **options)` in place of logits.

    With LoRA, `hidden` gains the adapters' columns, and `bias` is the matrix [V, columns] that multiplies them. The
    calls of the modules that hold the weights are nested, so that FSDP2 or ZeRO-3 has gathered all of them at once.
    """

    result: Tensor | None = None
    """A copy. FSDP2 may round what a module returns, Gemma caps it, and a change in place drops FSDP2's hook."""
    _output: Tensor

    def __init__(self, call: ExitStack, model: Any, loss_of: Callable[..., Tensor], **options: Any) -> None:
        self._head, self._loss_of, self._options = model.get_output_embeddings(), loss_of, options
        self._linear, self._adapters = parts_of(self._head)
        self._columns: list[tuple[Tensor, Any, float]] = []
        self._replace(call, self._linear, self._in_linear)
        if self._linear is not self._head:
            self._replace(call, self._head, self._in_wrapper)
        for name in self._adapters:
            self._replace(call, self._head.lora_B[name], partial(self._in_adapter, name))

    @property
    def loss(self) -> Tensor | None:
        return None if self.result is None else self.result.sum()

    def _replace(self, call: ExitStack, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        replace_head(call, module, forward)
        # ZeRO-3 gathers the weight for the backward pass in a node that it puts after the module's output.
        if any(map(versions.is_zero3_hook, versions.output_hooks(module))):
            call.enter_context(module.register_forward_hook(lambda _module, _args, output: self._keep(output)))

    def _keep(self, output: Tensor) -> None:
        self._output, self.result = output, output.clone()

    def _in_wrapper(self, hidden: Tensor) -> Tensor:
        self._hidden, self._columns = hidden, []
        return self._call_next()

    def _in_adapter(self, name: str, reduced: Tensor) -> Tensor:
        self._columns.append((reduced, self._head.lora_B[name], self._head.scaling[name]))
        return self._call_next()

    def _call_next(self) -> Tensor:
        if len(self._columns) == len(self._adapters):
            self._linear(self._hidden)
        else:
            head, name = self._head, self._adapters[len(self._columns)]
            casts = getattr(head, "cast_input_dtype_enabled", True)
            hidden = self._hidden.to(head.lora_A[name].weight.dtype) if casts else self._hidden
            head.lora_B[name](head.lora_A[name](head.lora_dropout[name](hidden)))
        return self._output

    def _in_linear(self, hidden: Tensor) -> Tensor:
        with profiled("loss"):
            hidden, bias = self._with_adapters(hidden) if self._adapters else (hidden, self._linear.bias)
            self._keep(self._loss_of(hidden, self._linear.weight, bias=bias, **self._options))
        return self._output

    def _with_adapters(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        pairs = [(reduced * scaling, up.weight) for reduced, up, scaling in self._columns]
        biases = [up.bias * scaling for _, up, scaling in self._columns if up.bias is not None]
        if biases := biases + [self._linear.bias] * (self._linear.bias is not None):
            pairs.append((torch.ones_like(hidden[..., :1]), torch.stack(biases).sum(0)[:, None]))
        columns, weights = ([x.to(hidden.dtype) for x in each] for each in zip(*pairs, strict=True))
        return torch.cat([hidden, *columns], -1), torch.cat(weights, 1)
