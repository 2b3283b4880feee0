"""Reversible instance attributes."""

import functools
from collections.abc import Callable
from typing import Any


def forward_like(method: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """`method` with the signature of `stock`, which Trainer and `generate` read. Unlike a closure, it deep-copies."""
    return functools.update_wrapper(functools.partial(method), stock, updated=())


class Override:
    """Sets an attribute on one instance, until `undo` or the end of a `with` block."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._had_one, self._previous = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self._value:
            return  # Someone has overridden it since, and restoring ours would drop theirs.
        if self._had_one:
            setattr(self._owner, self._name, self._previous)
        else:
            del vars(self._owner)[self._name]  # torch.compile would replay a delattr without the setattr before it.
