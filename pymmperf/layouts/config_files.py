"""Loading JSON and YAML as people write them."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pymmperf._utils.text_files import read_text


def load_config(path: Path, matters: Callable[[Any], bool]) -> Any:
    """A key that `matters` may not have two values in one mapping. Both formats would keep the last in silence."""
    text, suffix = read_text(path), path.suffix.lower()

    def as_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, value in pairs:
            if key in found and matters(key) and found[key] != value:
                raise ValueError(f"{path}: one mapping gives {key} twice, as {found[key]} and as {value}")
            found[key] = value
        return found

    if suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{")):
        return _load_json(path, text, as_dict)
    return _load_yaml(path, text, as_dict)


def _load_json(path: Path, text: str, as_dict: Callable[..., Any]) -> Any:
    # People leave comments and trailing commas in configs. Blanking them keeps the line numbers.
    for noise in (r"//[^\r\n]*|#[^\r\n]*|(?s:/\*.*?\*/)", r",(?=\s*[}\]])"):
        text = re.sub(rf'("(?:\\.|[^"\\])*")|{noise}', lambda found: found[1] or re.sub(r"\S", " ", found[0]), text)
    try:
        return json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None


def _load_yaml(path: Path, text: str, as_dict: Callable[..., Any]) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError(f"reading {path} needs PyYAML: pip install PyYAML") from None

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            as_dict((key.value, value.value) for key, value in node.value if isinstance(key.value, str))
            return node

    try:
        documents = [document for document in yaml.load_all(text, Loader) if document is not None]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise ValueError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}") from None
    if len(documents) > 1:
        raise ValueError(f"{path} holds {len(documents)} YAML documents, but a config is one")
    return documents[0] if documents else None
