"""What MkDocs needs beyond the pages, which are written to be read in a checkout."""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
_OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)")
_NAME = re.compile(r"\[`([\w.]+)`\]\(\.\./pymmperf/[^)]+\)")


class Examples(griffe.Extension):
    """griffe highlights a doctest only under the plural heading."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)


def _with_reference(page: str) -> str:
    """Add the docstrings of the names in each row of the table, which then links to them."""
    sections = []
    for task, row in re.findall(r"^\| \[(.*?)\](.*)", page, re.MULTILINE):
        sections += [f"## {task}", *(f"::: pymmperf.{name}" for name in _NAME.findall(row))]
    return "\n\n".join([_NAME.sub(r"[`\1`][pymmperf.\1]", page), *sections])


def on_files(files: Files, config: Any) -> None:
    """Make pages of the README, and of the other files outside `docs` that a page links to."""
    pages = {file.src_uri: file.content_string for file in files.documentation_pages()}
    readme = re.sub(r"\]\((?!http|#)", "](../", (ROOT / "README.md").read_text(encoding="utf-8"))
    pages |= {"overview.md": readme.replace("](../docs/", "]("), "api.md": _with_reference(pages["api.md"])}
    linked = {path for page in pages.values() for path in _OUTSIDE.findall(page)} - {"README.md"}
    for path in (path for path in sorted(linked) if (ROOT / path).is_file()):
        text = (ROOT / path).read_text(encoding="utf-8")
        content = f"# {path}\n\n````{'python' if path.endswith('.py') else 'text'}\n{text}\n````\n"
        files.append(File.generated(config, f"source/{path}.md", content=content))
    for name, page in pages.items():
        content = _OUTSIDE.sub(r"](source/\1.md", page.replace("](../README.md", "](overview.md"))
        if (file := files.get_file_from_path(name)) is None:
            files.append(File.generated(config, name, content=content))
        else:
            file.content_string = content
