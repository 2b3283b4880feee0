"""Finding the header of a list of sizes, and the columns to read."""

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from pymmperf.cli.delimited import Row

Choices: TypeAlias = Mapping[str, str]
"""For "width", "height" or "length", the column that the user chose: a name, or a number from 1."""

_WORDS = {
    "width": {"width", "widths", "imagewidth", "imgwidth", "w"},
    "height": {"height", "heights", "imageheight", "imgheight", "h"},
    "length": {"length", "lengths", "len", "lens", "seqlen", "seqlens", "tokens", "frames", "patches"},
}
ROLES = tuple(_WORDS)
_COUNTED = {"token", "frame", "patch"}
_COUNT_WORDS = {"n", "num", "number", "of", "count", "total", "seq", "sequence"}
_NOT_PIXELS = re.compile(r"(grid|patch|token|cell|tile|block|latent|feat|feature|inch|[cm]m|pt|percent|ratio)e?s?")
_ADVICE = "choose with --width-column and --height-column, or --length-column"


class Columns(NamedTuple):
    indices: tuple[int, ...]
    """Where the width and the height are, or the length."""
    names: tuple[str, ...]
    """Those columns' names; empty without a header."""
    max_cells: int


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?( ?px)?", cell.strip()) is not None


def is_comment(row: Row) -> bool:
    """A Markdown fence counts as one. A quoted cell does not, nor a spreadsheet's error value such as #N/A."""
    return '"' not in row.text[:2] and bool(re.match(r"```|#(?![A-Z/0-9]+[!?]?$|#+$)", row.cells[0].strip()))


def filled(cells: list[str]) -> int:
    """Count the cells up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def find_columns(rows: list[Row], choices: Choices, *, images_only: bool) -> tuple[int, Columns]:
    """From a file's first rows, return the index of the first row of data, and its columns."""
    numbers = [0 if is_comment(row) else sum(map(is_number, row.cells)) for row in rows]
    widths = [filled(row.cells) for row, count in zip(rows, numbers, strict=True) if count]
    width = widths[len(widths) // 2] if widths else 0
    # A header below a full row of data is a footer or a bad row, and taking it would drop that data.
    end = next(
        (i for i, row in enumerate(rows) if numbers[i] >= min(2, width) > 0 and filled(row.cells) == width), None
    )
    headers = {i: cells for i, row in enumerate(rows[:end]) if (cells := _as_header(row, choices, width))}
    start = next((i for i, row in enumerate(rows) if numbers[i] or _is_bad_size(row)), 0)
    above = [row for row in rows[:start] if not is_comment(row) and filled(row.cells) >= min(2, width)]
    first, (line, cells, _) = rows[start].cells, above[-1] if above else rows[start]
    try:
        if headers:
            # Titles may mention sizes too, so prefer the row with the most cells, and then one that data follows.
            best = max(
                headers, key=lambda i: (not is_comment(rows[i]), filled(headers[i]), any(numbers[i + 1 : i + 2]))
            )
            line = rows[best].line
            return best + 1, named_columns(headers[best], choices, images_only=images_only)
        if wanted := " or ".join(repr(name) for name in choices.values() if not name.isdecimal()):
            raise ValueError(f"no column is named {wanted}; found {_listed(cells)}")
        if choices:
            return start, named_columns(max(cells, first, key=len), choices, images_only=images_only)._replace(names=())
        if filled(first) == 1 and width and not images_only:
            return start, Columns((0,), (cells[0].strip(),) if above else (), 1)
        if above or not width:
            raise ValueError(f"no columns for width and height, or length, in {_listed(cells)}; {_ADVICE}")
        if filled(cells) > 2:
            raise ValueError(f"more than two columns need a header; add one, or {_ADVICE}, by number")
        firsts = [row.cells[0].strip() for row in rows[start:]]
        if len(firsts) > 2 and firsts in ([str(base + i) for i in range(len(firsts))] for base in (0, 1)):
            raise ValueError("the first column counts the rows; add a header, or pass --length-column 2")
        return start, Columns((0, 1), (), 2)
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None


def named_columns(header: list[str], choices: Choices, *, images_only: bool) -> Columns:
    found = {role: _candidates(header, role, choices) for role in ROLES}
    is_length = "length" in choices or not (choices or images_only or found["width"] or found["height"])
    # "caption_length" beside an image's size is something else, but "tokens" or "num_frames" may be the work.
    rivals = [header[i] for i in found["length"] if _words(header[i]) <= _WORDS["length"] | _COUNTED | _COUNT_WORDS]
    if rivals and found["width"] and found["height"] and not (choices or images_only):
        raise ValueError(f"both the image size and {_listed(rivals)} could give the work; {_ADVICE}")
    indices: list[int] = []
    for role in ("length",) if is_length else ("width", "height"):
        if len(found[role]) > 1:
            options = ", ".join(f"{header[i].strip()!r} (column {i + 1})" for i in found[role])
            raise ValueError(f"several columns could be the {role}: {options}; choose with --{role}-column")
        if not found[role]:
            wanted = f"column {choices[role]!r}" if role in choices else f"{role} column"
            raise ValueError(f"no {wanted} in {_listed(header)}; {_ADVICE}")
        name = header[found[role][0]].strip()
        if found[role][0] in indices:
            raise ValueError(f"width and height need a column each, but both are {name!r}")
        if not is_length and role not in choices and any(map(_NOT_PIXELS.fullmatch, _words(name))):
            raise ValueError(
                f"{name!r} does not look like a size in pixels; {_ADVICE}. For a grid of patches, also pass "
                "--cell-size 1 --patches-per-cell 1 --max-cells 100000000"
            )
        indices += found[role]
    return Columns(tuple(indices), tuple(header[i].strip() for i in indices), len(header))


def _as_header(row: Row, choices: Choices, width: int) -> list[str] | None:
    """Return the row's cells if they name a size. A row of data has `width` cells."""
    cells = row.cells
    if is_comment(row):  # numpy.savetxt writes its header as a comment, and "#" also names a column of row numbers.
        is_mark = cells[0].strip() == "#" and filled(cells) > width
        cells = cells[1:] if is_mark else [cells[0].lstrip("# ") or "#", *cells[1:]]
        if filled(cells) != width or width == 1:
            return None
    plain = set(map(_plain, cells))
    if names := {_plain(name) for name in choices.values() if not name.isdecimal()}:
        return cells if names & plain else None
    if any(map(is_number, cells)):  # In a row of data, a file name or a caption may contain any word.
        return cells if {"width", "height"} <= plain else None
    roles = {role for role in ROLES if _candidates(cells, role, {})}
    is_title = filled(cells) == 1 and roles != {"length"} and not plain & (_WORDS["width"] | _WORDS["height"])
    return cells if roles and not is_title else None


def _is_bad_size(row: Row) -> bool:
    """Such a row is refused later. Taken for a title, it would be lost."""
    pattern = r"#.*|n/?a|nan|null|none|inf|[-+]?\d\S*|[\d\s]+"
    return not is_comment(row) and bool(re.fullmatch(pattern, row.cells[0].strip(), re.IGNORECASE))


def _candidates(header: list[str], role: str, choices: Choices) -> list[int]:
    if (choice := choices.get(role)) is not None:
        names = [str(i + 1) if choice.isdecimal() else _plain(cell) for i, cell in enumerate(header)]
        return [i for i, name in enumerate(names) if name == _plain(choice)]
    words = list(map(_words, header))
    is_count = [role == "length" and cell & _COUNTED and cell & {"count", "num"} for cell in words]
    found = [i for i, cell in enumerate(words) if cell & _WORDS[role] or is_count[i]]
    # A lone letter is weak evidence: "time (h)" is no rival to "height".
    return [i for i in found if words[i] & _WORDS[role] - {"w", "h"} or len(words[i]) == 1] or found


def _words(cell: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _plain(cell: str) -> str:
    return " ".join(cell.casefold().split())


def _listed(cells: list[str]) -> str:
    return ", ".join(repr(cell.strip()[:40]) for cell in cells[:12]) + (", ..." if len(cells) > 12 else "")
