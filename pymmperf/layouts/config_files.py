"""Loading JSON and YAML as people write them."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pymmperf._utils.text import printable, read_text


def load_config(path: Path, matters: Callable[[Any], bool]) -> Any:
    """Both formats keep only the last value of a repeated key. Refuse that where it loses a key that `matters`."""

    def as_dict(given: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        kept = dict(pairs := list(given))
        for key, value in pairs:
            if value is not kept[key] and _has_key({key: value}, matters, set()) and value != kept[key]:
                raise ValueError(f"one mapping gives {key} twice, as {value} and as {kept[key]}")
        return kept

    text, suffix = read_text(path), path.suffix.lower()
    try:
        if suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{")):
            import json5

            # JSON5 lacks "#" comments, which released configs may have.
            text = re.sub(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//.*|/\*(?s:.*?)\*/)|#.*""", r"\1", text)
            return json5.loads(text, object_pairs_hook=as_dict)
        return _load_yaml(text, as_dict)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"^<string>:(\d+) ", r"line \1: not valid JSON: ", str(error))
        raise ValueError(printable(f"{path}, {cause}")) from None


def _has_key(node: Any, matters: Callable[[Any], bool], seen: set[int]) -> bool:
    if not isinstance(node, (dict, list)) or id(node) in seen:
        return False
    seen.add(id(node))
    items = node.items() if isinstance(node, dict) else enumerate(node)
    return any(matters(key) or _has_key(child, matters, seen) for key, child in items)


def _load_yaml(text: str, as_dict: Callable[..., Any]) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError("reading a YAML config needs PyYAML: pip install PyYAML") from None

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            pairs = [(key.value, value) for key, value in node.value if key.tag.endswith(":str")]
            if len(dict(pairs)) < len(pairs):
                as_dict([(key, yaml.constructor.SafeConstructor().construct_document(value)) for key, value in pairs])
            return node

    try:
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise ValueError(f"{f'line {mark.line + 1}: ' if mark else ''}not valid YAML: {problem}") from None
    if len(documents) > 1:
        raise ValueError(f"which holds {len(documents)} YAML documents, must hold one")
    return documents[0] if documents else None
