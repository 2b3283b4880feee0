"""Finding each module's parallel sizes in a nested JSON or YAML config, or in parsed arguments."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pymmperf._text_files import read_text

DECODER = "text_decoder"
STANDARD_MODULES = ("image_encoder", "audio_encoder", DECODER)
_GENERAL_SECTIONS = ("", "args", "gpt_args", "parallel", "parallelism")
_LONG_NAMES = {"tp": "tensor", "cp": "context", "pp": "pipeline", "dp": "data"}
_DIMS = {
    name: dim
    for dim, word in _LONG_NAMES.items()
    for name in (dim, f"{dim}_size", f"{word}_parallel_size", f"{word}_model_parallel_size")
}

Sizes = dict[str, int]


def read_layouts(config: Any) -> dict[str, Sizes]:
    """The standard modules that `config` mentions, and any other entry that gives all of tp, cp and pp."""
    source = "the config"
    if isinstance(config, (str, os.PathLike)):
        source, config = os.fspath(config), _load(Path(config))
    if (root := _entries(config)) is None:
        raise ValueError(f"{source} must hold a mapping of settings, got {type(config).__name__}")
    try:
        found: dict[str, list[tuple[str, Sizes]]] = {}
        for name, where, sizes in _walk(root, "", "", ()):
            found.setdefault(name, []).append((where, sizes))
        # Megatron's own options describe the decoder.
        general = _agreed(DECODER, found.pop("", []), fallback=True)
        layouts = {name: _agreed(name, places) for name, places in found.items()}
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if not layouts:
        raise ValueError(f"{source} names no module: expected {', '.join(STANDARD_MODULES)} with tp, cp and pp")
    return {**layouts, DECODER: {**general, **layouts.get(DECODER, {})}}


def as_sizes(entries: Mapping[Any, Any], where: str) -> Sizes:
    """The parallel sizes among `entries`, under their short or their Megatron names."""
    sizes: Sizes = {}
    for key, value in entries.items():
        if (dim := _DIMS.get(_normal(key))) is None or value is None:
            continue
        if not re.fullmatch(r"\+?0*[1-9]\d{0,8}(\.0*)?", str(value).strip(), re.ASCII):
            raise ValueError(f"{where}{key} must be a positive whole number, got {value!r}")
        if sizes.setdefault(dim, size := int(float(value))) != size:
            raise ValueError(f"{where}{key} is {size}, but {dim} is also given as {sizes[dim]}")
    return sizes


def is_size_name(key: Any) -> bool:
    return _normal(key) in _DIMS


def _normal(key: Any) -> str:
    return re.sub(r"[-\s]", "_", str(key).strip().lower())


def _entries(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if callable(getattr(node, "to_dict", None)):
        return _entries(node.to_dict())
    return vars(node) if type(node).__name__.endswith("Namespace") or hasattr(node, "__dataclass_fields__") else None


def _walk(
    node: Any, key: str, where: str, ancestors: tuple[int, ...], module: str = ""
) -> Iterator[tuple[str, str, Sizes]]:
    """(module or "", the place, its sizes), with `module` the standard one that `node` lies in."""
    if id(node) in ancestors:
        return
    ancestors = (*ancestors, id(node))
    if isinstance(node, (list, tuple)):
        for index, item in enumerate(node):
            yield from _walk(item, key, f"{where[:-1]}[{index}].", ancestors, module)
        return
    if (entries := _entries(node)) is None:
        return
    module = _normal(key) if _normal(key) in STANDARD_MODULES else module
    if module or (key and {"tp", "cp", "pp"} <= set(map(_normal, entries)) and _normal(key) not in _GENERAL_SECTIONS):
        yield module or key, where[:-1], as_sizes(entries, where)
    elif _normal(key) in _GENERAL_SECTIONS:
        yield "", where[:-1] or "the top level", as_sizes(entries, where)
    for name, child in entries.items():
        for standard in STANDARD_MODULES:  # Flat arguments, such as --image-encoder-tp.
            rest = _normal(name).removeprefix(f"{standard}_")
            if rest != _normal(name) and rest in _DIMS and child is not None:
                yield standard, f"{where}{name}", as_sizes({rest: child}, f"{where}{standard}_")
        yield from _walk(child, str(name), f"{where}{name}.", ancestors, module)


def _agreed(module: str, places: list[tuple[str, Sizes]], fallback: bool = False) -> Sizes:
    first: dict[str, tuple[str, int]] = {}
    for where, sizes in places:
        for dim, size in sizes.items():
            if first.setdefault(dim, (where, size))[1] != size:
                raise ValueError(f"{module} has {dim} {first[dim][1]} at {first[dim][0]}, but {size} at {where}")
    return {dim: size for dim, (_, size) in first.items() if not (fallback and dim == "dp")}


def _load(path: Path) -> Any:
    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml") or not (
        path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    ):
        return _load_yaml(path, text)
    # People leave comments and trailing commas in configs. Blanking them keeps the line numbers.
    for noise in (r"//[^\r\n]*|#[^\r\n]*|/\*.*?\*/", r",(?=\s*[}\]])"):
        text = re.sub(
            rf'("(?:\\.|[^"\\])*")|{noise}', lambda m: m[1] or re.sub(r"\S", " ", m[0]), text, flags=re.DOTALL
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None


def _load_yaml(path: Path, text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError(f"reading {path} needs PyYAML: pip install PyYAML") from None
    try:
        documents = [document for document in yaml.safe_load_all(text) if document is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise ValueError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}") from None
    if len(documents) > 1:
        raise ValueError(f"{path} holds {len(documents)} YAML documents, but a config is one")
    return documents[0] if documents else None
