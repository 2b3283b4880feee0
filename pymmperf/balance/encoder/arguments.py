"""A call's arguments, reachable by name and by position however they were passed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from pymmperf.balance.encoder.spec import Key


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _takes_anything(function: Callable[..., Any]) -> bool:
    return [each.kind.name for each in inspect.signature(function).parameters.values()] == [
        "VAR_POSITIONAL",
        "VAR_KEYWORD",
    ]


def innermost_module(module: nn.Module) -> nn.Module:
    """Looks through wrappers such as DDP, whose `forward` takes just *args and **kwargs."""
    while len(children := list(module.children())) == 1 and _takes_anything(module.forward):
        module = children[0]
    return module


def check_keys(module: nn.Module, keys: Sequence[Key]) -> None:
    parameters = inspect.signature(innermost_module(module).forward).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in keys:
            if isinstance(key, str) and key not in parameters:
                raise ValueError(f"{type(module).__name__} has no argument {key!r}; it takes {list(parameters)}")


class Arguments:
    def __init__(self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._names, self.args, self.kwargs = names, list(args), dict(kwargs)

    def label(self, key: Key) -> str:
        return self._locate(key)[1] or f"argument {key}"

    def get(self, key: Key) -> Any:
        position, name = self._locate(key)
        if position is not None and position < len(self.args):
            return self.args[position]
        return None if name is None else self.kwargs.get(name)

    def set(self, key: Key, value: Any) -> None:
        position, name = self._locate(key)
        if position is not None and (position < len(self.args) or name is None):
            self.args += [None] * (position + 1 - len(self.args))
            self.args[position] = value
        elif name is not None:
            self.kwargs[name] = value

    def drop(self, key: Key) -> None:
        position, name = self._locate(key)
        if position is not None and position < len(self.args):
            self.args[position] = None
        elif name is not None:
            self.kwargs.pop(name, None)

    def as_dict(self) -> dict[Key, Any]:
        """By position, and by name where it is known."""
        by_position = {position: self.get(position) for position in range(max(len(self.args), len(self._names)))}
        return {**by_position, **dict(zip(self._names, by_position.values(), strict=False)), **self.kwargs}  # type: ignore[dict-item]

    def switches(self) -> tuple[tuple[str, bool], ...]:
        """The arguments that may change what the output holds, such as `return_dict`."""
        every: list[tuple[Key, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return tuple(sorted((self.label(key), value) for key, value in every if isinstance(value, bool)))

    def _locate(self, key: Key) -> tuple[int | None, str | None]:
        if isinstance(key, int):
            return key, self._names[key] if key < len(self._names) else None
        return self._names.index(key) if key in self._names else None, key
