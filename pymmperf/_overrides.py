"""Reversible instance attributes."""

from typing import Any


class Override:
    """Sets an attribute on one instance, until `undo`."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._had_one, self._previous = name in vars(owner), vars(owner).get(name)
        setattr(owner, name, value)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self._value:
            return  # Someone has overridden it since, and restoring ours would drop theirs.
        if self._had_one:
            setattr(self._owner, self._name, self._previous)
        else:
            delattr(self._owner, self._name)
