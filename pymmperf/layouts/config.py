"""Finding each module's parallel sizes in a nested JSON or YAML config, or in parsed arguments."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pymmperf._utils.text import printable
from pymmperf.layouts.config_files import load_config

DECODER = "text_decoder"
STANDARD_MODULES = ("image_encoder", "audio_encoder", DECODER)
_STANDARD = {name.replace("_", ""): name for name in STANDARD_MODULES}
_GENERAL_SECTIONS = ("", "args", "gptargs", "parallel", "parallelism")
_DIMS = {
    stem + ending: dim
    for dim, word in {"tp": "tensor", "cp": "context", "pp": "pipeline", "dp": "data"}.items()
    for stem in (dim, f"{word}parallel", f"{word}modelparallel")
    for ending in ("", "size", "degree")
}
# Expert and virtual-pipeline sizes are no part of a layout, and Megatron derives the transformer's from pp.
_LIKE_A_SIZE = re.compile(
    r"(?!expert|virtual|transformer).*(parallel(ism)?|_[tcpd]p)_?(size|degree)?"
    r"|[tcpds]p(_?[sd]\w{1,5})?|tensor|pipeline"
)
_MAX_ENTRIES = 1_000_000  # A few lines of YAML aliases can stand for billions.

Sizes = dict[str, int]


class _Place(NamedTuple):
    module: str
    """Empty for the decoder's defaults."""
    where: str
    sizes: Sizes


def read_layouts(config: Any) -> dict[str, Sizes]:
    """Return each module that `config` mentions, with the sizes that it gives."""
    source = "the config"
    if isinstance(config, (str, os.PathLike)):
        source, config = os.fspath(config), load_config(Path(config), lambda key: is_size_name(_split_flat(key)[1]))
    try:
        if (root := entries_of(config)) is None:
            raise ValueError(f"it must hold a mapping of settings, got {type(config).__name__}")
        places = _walk(root, "", "", "", (), count())
        layouts: dict[str, Sizes] = {}
        for module, where, sizes in places:
            for dim, size in sizes.items():
                if (known := layouts.setdefault(module, {}).setdefault(dim, size)) != size:
                    first = next(place.where for place in places if place.module == module and dim in place.sizes)
                    raise ValueError(f"{module or DECODER} has {dim} {known} at {first}, but {size} at {where}")
            layouts.setdefault(module, {})
        general, own = layouts.pop("", {}), layouts.get(DECODER, {})  # Megatron's own options describe the decoder.
        if not layouts:
            raise ValueError(f"it names no module: expected {', '.join(STANDARD_MODULES)} with tp, cp and pp")
        for name in layouts:
            if not own and name != DECODER and not _normal(name).endswith(("encoder", "tower")):
                message = f"{name} has sizes and {DECODER} has none; if {name} is the decoder, rename it {DECODER}"
                _doubt(message, is_certain=_normal(name) == "decoder" and DECODER not in layouts)
    except (ValueError, RecursionError) as error:
        raise ValueError(printable(f"{source}: {error}")) from None
    if any(general.get(dim, 1) != size for dim, size in own.items()):
        general.pop("dp", None)  # It followed from the other defaults.
    return {**layouts, DECODER: general | own}


def as_sizes(entries: Mapping[Any, Any], where: str) -> Sizes:
    """Return the parallel sizes among `entries`, under their short or their long names."""
    sizes: Sizes = {}
    for key, value in entries.items():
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


def entries_of(node: Any) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if callable(getattr(node, "to_dict", None)):
        return entries_of(node.to_dict())
    return vars(node) if type(node).__name__.endswith("Namespace") or hasattr(node, "__dataclass_fields__") else None


def _normal(key: Any) -> str:
    return re.sub(r"[-_\s]", "", str(key).lower())


def _split_flat(key: Any) -> tuple[str, str]:
    """Split a flat argument, such as image_encoder_tp, into its module and the rest. Other keys have no module."""
    start = next(filter(_normal(key).startswith, _STANDARD), "")
    return _STANDARD.get(start, ""), _normal(key)[len(start) :]


def _doubt(message: str, *, is_certain: bool = False) -> None:
    """A config holds other programs' settings too, so only a certain mistake is an error."""
    if is_certain:
        raise ValueError(message)
    warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _check_unread(key: str, value: Any, parent: str, where: str) -> None:
    """Report a setting that is not read, but looks as if it were meant to give a size."""
    module, rest = _split_flat(key)
    is_module = bool(module) and not rest
    # "tp2" may well be the name of a section, so it is a mistake only as a module's value.
    for text, pattern in ((key, r"[:=]"), (value if is_module else None, r"[:=]|\d+\b")):
        if isinstance(text, str) and re.match(rf"\s*[tcpd]p\s*({pattern})", text, re.IGNORECASE):
            raise ValueError(f"{where} has the text {text!r}; write a mapping such as {{tp: 2}}, with the space")
    is_plain = isinstance(value, (int, float, str)) or (isinstance(value, list) and {*map(type, value)} == {int})
    if not is_plain or not re.fullmatch(r"(?![01]$)\[?\d+(\.0|[, x]+\d+)*]?", str(value)):
        return
    if is_module:  # Elsewhere, as in `num_layers: {image_encoder: 32}`, the number may be anything.
        is_certain = _normal(parent) in (*_GENERAL_SECTIONS, "model", "modules", "layout", "layouts")
        _doubt(f"{where} is {value!r}, which names no dim; write a mapping such as {{tp: 2}}", is_certain=is_certain)
    elif close := get_close_matches(rest, _DIMS, 1, 0.93):
        raise ValueError(f"{where} is not a known size; did you mean {_DIMS[close[0]]}?")
    elif _LIKE_A_SIZE.fullmatch(re.sub(r"[-\s]", "_", key.lower())):
        _doubt(f"{where} looks like a parallel size, but is not read; the sizes are tp, cp, pp and dp")


def _walk(node: Any, key: str, where: str, module: str, path: tuple[int, ...], visits: Iterator[int]) -> list[_Place]:
    """Return the places with sizes in `node`, which is the value of `key` and lies inside `module`."""
    if next(visits) > _MAX_ENTRIES:
        raise ValueError(f"it has more than {_MAX_ENTRIES:,} entries")
    if id(node) in path:
        return []
    path, standard, places = (*path, id(node)), _STANDARD.get(_normal(key)), []
    if isinstance(node, Sequence) and not isinstance(node, (str, bytes)):
        for index, item in enumerate(node):
            places += _walk(item, key, f"{where[:-1]}[{index}].", module, path, visits)
        return places
    if (entries := entries_of(node)) is None:
        return [_Place(standard, where[:-1], as_sizes(getattr(node, "__dict__", {}), where))] if standard else []

    is_named = not module and _normal(key).endswith(("encoder", "decoder", "tower"))
    module = standard or (printable(key) if is_named else module)
    for name, child in entries.items():
        owner, rest = _split_flat(name)
        if rest not in _DIMS:
            _check_unread(str(name), child, key, f"{where}{name}")
        elif owner and child is not None:
            places.append(_Place(owner, f"{where}{name}", as_sizes({rest: child}, f"{where}{owner}_")))
        places += _walk(child, str(name), f"{where}{name}.", module, path, visits)

    dims = {_DIMS[_normal(name)] for name in entries if is_size_name(name)}
    if not (module or _normal(key) in _GENERAL_SECTIONS or any(place.module in STANDARD_MODULES for place in places)):
        if not dims >= {"tp", "cp", "pp"}:
            if dims:
                _doubt(f"the parallel sizes at {where[:-1]} belong to no module")
            return places
        module = printable(key)
    sizes = as_sizes(entries, where)
    return [_Place(module, where[:-1] or "the top level", sizes), *places] if sizes or standard else places
