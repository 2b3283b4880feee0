"""Telling whoever reads the logits of a fused call why there are none."""

import logging
import sys
from functools import cache
from typing import Any

import torch

ADVICE = (
    "If your code needs them, pass fuse_loss=False to patch_model or PatchCallback, or --no-fuse-loss to pymmperf run."
)
MESSAGE = f"pymmperf has fused the loss, so this call's logits are None. {ADVICE}"
_MADE_BY_DATACLASS = ("__repr__", "__eq__")


class _WithoutLogits:
    @property
    def logits(self) -> Any:
        return _explained(vars(self).get("logits"))

    @logits.setter
    def logits(self, value: Any) -> None:
        vars(self)["logits"] = value

    def get(self: Any, key: Any, default: Any = None) -> Any:
        found = dict(self.items()).get(key, default)
        return _explained(found) if key == "logits" else found

    def __getitem__(self, key: Any) -> Any:
        if key == "logits" and key not in self:  # type: ignore[operator]
            raise KeyError(MESSAGE)
        return super().__getitem__(key)  # type: ignore[misc]

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return _make, (type(self).__bases__[1], dict(self.items()))


def _make(stock: type, fields: dict[str, Any]) -> Any:
    return stock(**fields)


def _explained(logits: Any) -> Any:
    """Only code that names the logits is told. DDP, the compiler's guards and the like walk over every field."""
    if logits is None and not torch.compiler.is_compiling():
        code = sys._getframe(2).f_code
        if "logits" in (*code.co_names, *code.co_consts) and code.co_name not in _MADE_BY_DATACLASS:
            _explain()
    return logits


@cache
def _explain() -> None:
    """It is logged, since a warning can be made an error, and a caller may only be testing for None."""
    logging.getLogger("pymmperf").warning(MESSAGE)


@cache
def _explaining(stock: type) -> type:
    return type(stock)(stock.__name__, (_WithoutLogits, stock), {"__module__": __name__})


def explain_missing_logits(output: Any) -> Any:
    """Return a model's output as a subclass that logs `MESSAGE` the first time that its logits are read."""
    if isinstance(output, tuple) or isinstance(getattr(type(output), "logits", None), property):
        return output  # A `ScoredOutput` explains itself.
    stock: type = type(output)
    return _explaining(stock)(**output)
