"""Logits that are computed only if something other than the fused loss reads their values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils import versions

_METADATA = {"shape", "device", "dtype", "ndim", "requires_grad", "is_cpu", "is_cuda"}
_METADATA_METHODS = {"size", "dim", "numel", "__len__", "is_floating_point"}


@dataclass
class Product:
    """`linear(hidden, weight)`, as `dtype`."""

    hidden: Tensor
    weight: Tensor
    dtype: torch.dtype
    linear: Callable[[Tensor, Tensor], Tensor]
    has_gradients: bool

    @cached_property
    def value(self) -> Tensor:
        with torch.set_grad_enabled(self.has_gradients):
            return self.linear(self.hidden, self.weight).to(self.dtype)

    @property
    def was_edited(self) -> bool:
        return "value" in vars(self) and versions.may_have_changed_in_place(self.value)


class DeferredLogits(Tensor):
    """Has the logits' shape, device and dtype, and follows them through `float` and moves or slices of the tokens.

    Any other use computes them, from the weight as it is by then.
    """

    product: Product

    @classmethod
    def of(cls, product: Product) -> "DeferredLogits":
        deferred = _Placeholder.apply(product.hidden, product.weight, product).as_subclass(cls)
        deferred.product = product
        return deferred

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA_METHODS or (name == "__get__" and getattr(func, "__self__").__name__ in _METADATA):  # noqa: B009
            return super().__torch_function__(func, types, args, kwargs)
        if args and isinstance(args[0], cls) and not kwargs and "value" not in vars(product := args[0].product):
            if name == "contiguous":
                return args[0]
            if name == "float":
                return cls.of(replace(product, dtype=torch.float32))
            if _moves_tokens(name, args[1:]):
                return cls.of(replace(product, hidden=func(product.hidden, *args[1:])))
        return func(*_computed(args), **_computed(kwargs))


def _moves_tokens(name: str, arguments: tuple[Any, ...]) -> bool:
    """Whether the call leaves the last of three dims alone, so that it can be made on the hidden states instead."""
    if name == "transpose":
        return arguments in ((0, 1), (1, 0))
    if name != "__getitem__" or not isinstance(index := arguments[0], tuple) or len(index) != 3:
        return False
    return all(part is ... or isinstance(part, slice) for part in index) and index[-1] == slice(None)


def _computed(x: Any) -> Any:
    if type(x) in (tuple, list):
        return type(x)(map(_computed, x))
    if type(x) is dict:
        return {key: _computed(value) for key, value in x.items()}
    return x.product.value if isinstance(x, DeferredLogits) else x


class _Placeholder(torch.autograd.Function):
    """A custom autograd function links to its input without asking `__torch_function__`, so this needs a gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, product: Product) -> Tensor:
        ctx.product = product
        return hidden.new_full((), torch.nan, dtype=product.dtype).expand(*hidden.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        product, needed = ctx.product, ctx.needs_input_grad[:2]
        leaves = [
            x.detach().requires_grad_(need) for x, need in zip((product.hidden, product.weight), needed, strict=True)
        ]
        with torch.enable_grad():
            product.linear(*leaves).to(product.dtype).backward(gradient)
        return leaves[0].grad, leaves[1].grad, None
