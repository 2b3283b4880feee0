"""The patched `forward`, in a form that stays with its own model when others wrap it and the model is copied."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pymmperf._utils.overrides import Override


class Forward:
    """Calls `method`, and has the signature of `stock`, which Trainer and `generate` read."""

    __wrapped__: Callable[..., Any]

    def __init__(self, model: Any, method: Callable[..., Any], stock: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock, updated=())
        self._method, self._alias = method, "_pymmperf_forward"
        while self._alias in vars(model):  # An earlier patch's, which a wrapper still calls.
            self._alias += "_"
        self._model = model
        self._overrides = Override(model, "forward", self), Override(model, self._alias, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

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
        """Unless a wrapper has come since, which goes on calling this."""
        if vars(self._model).get("forward") is self:
            for override in self._overrides:
                override.undo()


def runs_forward_of(model: Any, stock_class: Any) -> bool:
    # accelerate wraps forward for mixed precision, and keeps the original under this name.
    unwrapped = vars(model).get("_original_forward", model.forward)
    while isinstance(unwrapped, Forward):
        unwrapped = unwrapped.__wrapped__  # An earlier patch, which such a wrapper has kept in place.
    return getattr(unwrapped, "__func__", None) is stock_class.forward
