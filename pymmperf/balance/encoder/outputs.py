"""Finding the described tensors in an encoder's nested output, and putting others in their place."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pymmperf._utils.tree import Path, children_of, map_tensors, tensors_in
from pymmperf.balance.encoder.spec import EncoderSpec, Key


class Leaf(NamedTuple):
    path: Path
    field: int
    """The index into the spec's outputs."""
    tensor: Tensor


def label_of(path: Path) -> str:
    return "the output" + "".join(f"[{step!r}]" for step in path)


def _resolve(output: Any, key: Key) -> Path | None:
    """The path to a field, or None if a step on the way holds None."""
    node, path = output, []
    for word in str(key).split(".") if key != "" else []:
        if node is None:
            return None
        children = children_of(node) or {}
        names = list(getattr(node, "_fields", ()))
        step: Any = names.index(word) if word in names else word
        if step not in children and word.removeprefix("-").isdigit() and -len(children) <= int(word) < len(children):
            step = list(children)[int(word)]
        if step not in children:
            if dataclasses.is_dataclass(node) and getattr(node, word, False) is None:
                return None
            has = f", which has {names or list(children)}" if children else ""
            raise ValueError(f"the output has no field {key!r}: {word!r} is not in a {type(node).__name__}{has}")
        node = children[step]
        path.append(step)
    return tuple(path)


def find_leaves(spec: EncoderSpec, output: Any) -> list[Leaf]:
    """The described tensors. Of two fields that hold one, the deeper describes it."""
    paths = [_resolve(output, key) for key in spec.output_fields]
    fields = sorted(((path, index) for index, path in enumerate(paths) if path is not None), key=lambda f: -len(f[0]))
    leaves = []
    for path, tensor in tensors_in(output):
        if found := [index for start, index in fields if path[: len(start)] == start]:
            leaves.append(Leaf(path, found[0], tensor))
    if not leaves:
        where = f" in {list(spec.outputs)}" if isinstance(spec.outputs, Mapping) else ""
        raise ValueError(f"the encoder's output, a {type(output).__name__}, has no tensor{where}")
    return leaves


def with_tensors(output: Any, leaves: list[Leaf], tensors: list[Tensor]) -> Any:
    """`output` with these tensors for its leaves, and None for any other."""
    by_path = {leaf.path: tensor for leaf, tensor in zip(leaves, tensors, strict=True)}
    return map_tensors(output, lambda path, _: by_path.get(path))
