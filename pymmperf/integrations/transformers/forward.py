"""The patched `forward` methods, in forms that stay with their own modules when those are wrapped or copied."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import ORIGINAL_FORWARD
from pymmperf.integrations.transformers.trl_head import without_head


class Forward:
    """Replaces the model's `forward` by `method(stock, ...)`, with the signature that Trainer and `generate` read."""

    __wrapped__: Callable[..., Any]
    _stock: Callable[..., Any] | None = None
    _unwrapped: "Forward | None" = None

    def __init__(self, model: Any, method: Callable[..., Any], name: str = "forward") -> None:
        self._model, self._method, self._stock = model, method, getattr(model, name)
        functools.update_wrapper(self, self._stock, updated=())
        if name == "forward" and ORIGINAL_FORWARD in vars(model):
            # accelerate's `unwrap_model` follows `__wrapped__` to the original forward, which must be patched too.
            self.__wrapped__ = self._unwrapped = Forward(model, method, ORIGINAL_FORWARD)
        self._alias = "_pymmperf_forward"
        while self._alias in vars(model):  # An earlier patch's, which a wrapper still calls.
            self._alias += "_"
        self._overrides = Override(model, name, self), Override(model, self._alias, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(self.__wrapped__ if self._stock is None else self._stock, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """For mixed precision, accelerate wraps this and binds it to the model.

        Without it, accelerate wraps this object in a closure, and a deep copy would run the original's parameters.
        """
        alias, signature = self._alias, inspect.signature(self)

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[alias](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        unbound = signature.replace(parameters=[first, *signature.parameters.values()])
        vars(forward).update(__signature__=unbound, __wrapped__=self)
        return forward

    def undo(self) -> None:
        """Restore the stock forward, unless a wrapper has come since, which goes on calling this."""
        current, unwrapped = vars(self._model).get("forward"), self._unwrapped
        if current is not None and current in (self, unwrapped):
            for override in (*self._overrides, *(() if unwrapped is None else unwrapped._overrides)):
                override.undo()
            if unwrapped is not None and current is unwrapped:
                self._model.forward = unwrapped.__wrapped__


class PartForward:
    """Replaces the `forward` of the base model, the decoder or an encoder, and hands its calls to the patch.

    Copies and pickles leave the patch out, so that a part can be copied alone, as peft does. If the patch is copied
    too, it links itself again.
    """

    __wrapped__: Callable[..., Any]
    patch: Any = None

    def __init__(self, module: nn.Module) -> None:
        functools.update_wrapper(self, module.forward, assigned=("__name__", "__doc__"), updated=())
        self.module, self.is_base = module, False
        self.tower: int | None = None
        self._wraps_class = "forward" not in vars(module)

    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """Look the class's `forward` up at each call, since kernel libraries replace it after the model is made."""
        if self._wraps_class:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.patch is None:
            return self.stock(*args, **kwargs)
        return self.patch._part_forward(self, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "patch"}


def runs_forward_of(model: Any, stock_class: Any) -> bool:
    unwrapped = without_head(vars(model).get(ORIGINAL_FORWARD, model.forward))
    while isinstance(unwrapped, Forward):
        unwrapped = without_head(unwrapped.__wrapped__)  # An earlier patch, which a wrapper has kept in place.
    return getattr(unwrapped, "__func__", None) is stock_class.forward
