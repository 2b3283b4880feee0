"""Walking nested mappings, sequences and dataclasses that hold tensors."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

Path = tuple[Any, ...]


def children_of(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return dict(enumerate(node)) if isinstance(node, (list, tuple)) else None


def _holds_numbers(node: Any) -> bool:
    if isinstance(node, (list, tuple)):
        return len(node) > 0 and all(map(_holds_numbers, node))
    return isinstance(node, numbers.Number)


def tensors_in(node: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(node, Tensor):
        yield path, node
    for key, child in (children_of(node) or {}).items():
        yield from tensors_in(child, (*path, key))


def map_tensors(node: Any, replace: Callable[[Path, Tensor], Any], path: Path = (), plain: bool = False) -> Any:
    """Return a copy of the containers in `node`, with every tensor replaced. Other rows of numbers become None.

    With `plain`, mappings become dicts, and numbers and dataclasses are left as they are.
    """
    if isinstance(node, Tensor):
        return replace(path, node)
    if not plain and (isinstance(node, np.ndarray) or (isinstance(node, list) and _holds_numbers(node))):
        return None
    if (children := children_of(node)) is None or (plain and not isinstance(node, (Mapping, list, tuple))):
        return node
    mapped = {key: map_tensors(child, replace, (*path, key), plain) for key, child in children.items()}
    if isinstance(node, (list, tuple)):
        return type(node)(*mapped.values()) if hasattr(node, "_fields") else type(node)(mapped.values())
    if plain:
        return mapped
    if isinstance(node, Mapping) and dataclasses.is_dataclass(node):
        return type(node)(**mapped)  # transformers' ModelOutput keeps its keys and attributes in step.
    result = copy.copy(node)
    for key, child in mapped.items():
        if isinstance(node, Mapping):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
