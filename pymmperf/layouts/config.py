"""Finding each module's parallel sizes in a nested JSON or YAML config, or in parsed arguments."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pymmperf.layouts.config_files import load_config

DECODER = "text_decoder"
STANDARD_MODULES = ("image_encoder", "audio_encoder", DECODER)
_GENERAL_SECTIONS = ("", "args", "gptargs", "parallel", "parallelism")
_LONG_NAMES = {"tp": "tensor", "cp": "context", "pp": "pipeline", "dp": "data"}
_DIMS = {
    stem + ending: dim
    for dim, word in _LONG_NAMES.items()
    for stem in (dim, f"{word}parallel", f"{word}modelparallel")
    for ending in ("", "size", "degree")
}

Sizes = dict[str, int]
Place = tuple[str, Sizes]


def read_layouts(config: Any) -> dict[str, Sizes]:
    """Each module that `config` mentions, with the sizes that it gives."""
    source = "the config"
    if isinstance(config, (str, os.PathLike)):
        source, config = os.fspath(config), load_config(Path(config), is_size_name)
    if (root := entries_of(config)) is None:
        raise ValueError(f"{source} must hold a mapping of settings, got {type(config).__name__}")
    try:
        found: dict[str, list[Place]] = {}
        for name, place in _walk(root, "", "", (), ""):
            found.setdefault(name, []).append(place)
        # Megatron's own options describe the decoder.
        general = _agreed(DECODER, found.pop("", []))
        layouts = {name: _agreed(name, places) for name, places in found.items()}
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if not layouts:
        raise ValueError(f"{source} names no module: expected {', '.join(STANDARD_MODULES)} with tp, cp and pp")
    own = layouts.get(DECODER, {})
    if any(general.get(dim, 1) != size for dim, size in own.items()):
        general.pop("dp", None)  # It followed from the other defaults.
    return {**layouts, DECODER: general | own}


def as_sizes(entries: Mapping[Any, Any], where: str) -> Sizes:
    """The parallel sizes among `entries`, under their short or their long names."""
    sizes: Sizes = {}
    for key, value in entries.items():
        _refuse_run_together(key, f"{where}{key}")
        is_switch = isinstance(value, bool) and _normal(key).endswith("parallel")
        if (dim := _DIMS.get(_normal(key))) is None or value is None or is_switch:
            continue
        if not re.fullmatch(r"\+?0*[1-9]\d{0,8}(\.0*)?", str(value).strip(), re.ASCII):
            raise ValueError(f"{where}{key} must be a positive whole number, got {value!r}")
        if sizes.setdefault(dim, size := int(float(value))) != size:
            raise ValueError(f"{where}{key} is {size}, but {dim} is also given as {sizes[dim]}")
    return sizes


def is_size_name(key: Any) -> bool:
    return _normal(key) in _DIMS


def _normal(key: Any) -> str:
    return re.sub(r"[-_\s]", "", str(key).lower())


def _refuse_run_together(text: Any, where: str) -> None:
    if isinstance(text, str) and re.match(r"\s*(tp|cp|pp|dp)\s*[:=]", text, re.IGNORECASE):
        raise ValueError(f"{where} has the text {text!r}; write a mapping such as {{tp: 2}}, with the space")


def entries_of(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if callable(getattr(node, "to_dict", None)):
        return entries_of(node.to_dict())
    return vars(node) if type(node).__name__.endswith("Namespace") or hasattr(node, "__dataclass_fields__") else None


def _walk(node: Any, key: str, where: str, ancestors: tuple[int, ...], module: str) -> list[tuple[str, Place]]:
    """The places with sizes, each with its module, or "" for the decoder's defaults. `node` lies inside `module`."""
    if id(node) in ancestors:
        return []
    ancestors = (*ancestors, id(node))
    if isinstance(node, (list, tuple)):
        items = (_walk(item, key, f"{where[:-1]}[{i}].", ancestors, module) for i, item in enumerate(node))
        return [found for each in items for found in each]
    standard = {_normal(name): name for name in STANDARD_MODULES}
    if (entries := entries_of(node)) is None:
        if _normal(key) not in standard:
            return []
        _refuse_run_together(node, where[:-1])
        return [(standard[_normal(key)], (where[:-1], {}))]

    is_named = not module and _normal(key).endswith(("encoder", "decoder", "tower"))
    module = standard.get(_normal(key), key if is_named else module)
    inside: list[tuple[str, Place]] = []
    for name, child in entries.items():
        for start, owner in standard.items():  # Flat arguments, such as --image-encoder-tp.
            if _normal(name).startswith(start) and (rest := _normal(name)[len(start) :]) in _DIMS and child is not None:
                inside.append((owner, (f"{where}{name}", as_sizes({rest: child}, f"{where}{owner}_"))))
        inside += _walk(child, str(name), f"{where}{name}.", ancestors, module)

    dims = {_DIMS[_normal(name)] for name in entries if is_size_name(name)}
    if not module and _normal(key) not in _GENERAL_SECTIONS and not any(name in STANDARD_MODULES for name, _ in inside):
        if not dims >= {"tp", "cp", "pp"}:
            if dims:
                warnings.warn(f"the parallel sizes at {where[:-1]} belong to no module", RuntimeWarning, stacklevel=2)
            return inside
        module = key
    sizes = as_sizes(entries, where)
    return (
        [(module, (where[:-1] or "the top level", sizes)), *inside] if sizes or module in STANDARD_MODULES else inside
    )


def _agreed(module: str, places: list[Place]) -> Sizes:
    first: dict[str, tuple[str, int]] = {}
    for where, sizes in places:
        for dim, size in sizes.items():
            if first.setdefault(dim, (where, size))[1] != size:
                raise ValueError(f"{module} has {dim} {first[dim][1]} at {first[dim][0]}, but {size} at {where}")
    return {dim: size for dim, (_, size) in first.items()}
