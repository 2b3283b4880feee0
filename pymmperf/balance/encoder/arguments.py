"""A call's arguments, reachable by name and by position however they were passed."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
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


class Parameters(NamedTuple):
    positional: Sequence[str]
    defaults: dict[str, Any]
    """Of every named parameter; `inspect.Parameter.empty` if it has none."""

    @classmethod
    def of(cls, module: nn.Module, keys: Sequence[Key]) -> "Parameters":
        """Those of the module's `forward`, which must accept `keys`."""
        module = innermost_module(module)
        every = inspect.signature(module.forward).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in every.values()):
            for key in (key for key in keys if isinstance(key, str) and key not in every):
                raise ValueError(f"{type(module).__name__} has no argument {key!r}; it takes {list(every)}")
        named = {name: each.default for name, each in every.items() if not each.kind.name.startswith("VAR_")}
        return cls(positional_names(module.forward), named)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, str, torch.dtype) or (type(value) is float and value == value)


class Arguments:
    def __init__(self, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._names, self._defaults = parameters
        self.args, self.kwargs = list(args), dict(kwargs)

    def emptied(self) -> "Arguments":
        return Arguments(Parameters(self._names, self._defaults), (), {})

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
        if (position is not None and position < len(self.args)) or name in self._defaults:
            self.set(key, None)
        elif name is not None:
            self.kwargs.pop(name, None)

    def as_dict(self) -> dict[Key, Any]:
        """By position, and by name where it is known."""
        by_position = {position: self.get(position) for position in range(max(len(self.args), len(self._names)))}
        return {**by_position, **dict(zip(self._names, by_position.values(), strict=False)), **self.kwargs}  # type: ignore[dict-item]

    def settings(self, described: Sequence[Key]) -> dict[str, Any]:
        """The plain values of the named parameters that are not `described`, defaults included."""
        values = {**self._defaults, **dict(zip(self._names, self.args, strict=False)), **self.kwargs}
        others = self._defaults.keys() - map(self.label, described)
        return {name: values[name] for name in self._defaults if name in others and _is_plain(values[name])}

    def switches(self) -> tuple[tuple[str, bool], ...]:
        """The arguments that may change what the output holds, such as `return_dict`."""
        every: list[tuple[Key, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return tuple(sorted((self.label(key), value) for key, value in every if isinstance(value, bool)))

    def _locate(self, key: Key) -> tuple[int | None, str | None]:
        if isinstance(key, int):
            return key, self._names[key] if key < len(self._names) else None
        return self._names.index(key) if key in self._names else None, key
