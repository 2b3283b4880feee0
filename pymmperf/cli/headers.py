"""Finding the header of a list of sizes, and the columns to read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from pymmperf.cli.delimited import Row, is_number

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
_MISSING = re.compile(r"#.*|n/?a|nan|null|none|inf", re.IGNORECASE)
_ADVICE = "choose with --width-column and --height-column, or --length-column"


@dataclass(frozen=True)
class Layout:
    columns: tuple[int, ...]
    """Where the width and the height are, or the length."""
    names: tuple[str, ...]
    """Those columns' names; empty without a header."""
    cells: int
    """How many cells a row may have."""


def is_comment(cells: list[str]) -> bool:
    """Or a Markdown fence. "#" also starts a spreadsheet's error value such as #N/A, which must not vanish."""
    return re.match(r"```|#(?![A-Z/0-9]+[!?]?$|#+$)", cells[0].strip()) is not None


def filled(cells: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def find_layout(rows: list[Row], choices: Choices, *, images_only: bool) -> tuple[int, Layout]:
    """From a file's first rows: the index of the first row of data, and its layout. Errors start with the line."""
    numeric = [i for i, (_, cells) in enumerate(rows) if not is_comment(cells) and any(map(is_number, cells))]
    cells_a_row = filled(rows[numeric[len(numeric) // 2]][1]) if numeric else 0
    if (header := _find_header(rows, choices, cells_a_row)) is not None:
        line, cells = header[1]
        try:
            return header[0] + 1, layout_of(cells, choices, images_only=images_only)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None

    start = next((i for i, (_, cells) in enumerate(rows) if not is_comment(cells) and _is_data(cells)), 0)
    above = [row for row in rows[:start] if not is_comment(row[1]) and filled(row[1]) >= min(2, cells_a_row)]
    line, cells = above[-1] if above else rows[start]
    if choices and all(map(str.isdecimal, choices.values())) and ("length" in choices or len(choices) == 2):
        columns = tuple(int(choices[role]) - 1 for role in ROLES if role in choices)
        if not all(0 <= column < len(rows[start][1]) for column in columns) or len(set(columns)) < len(columns):
            raise ValueError(f"line {rows[start][0]}: choose different columns from 1 to {len(rows[start][1])}")
        return start, Layout(columns, (), max(len(cells), len(rows[start][1])))
    if choices:
        wanted = " or ".join(repr(name) for name in choices.values() if not name.isdecimal()) or "width or height"
        raise ValueError(f"line {line}: no column is named {wanted}; found {_listed(cells)}")
    if filled(rows[start][1]) == 1 and numeric and not images_only:
        return start, Layout((0,), (cells[0].strip(),) if above else (), 1)
    if above or not numeric:
        raise ValueError(f"line {line}: no columns for width and height, or length, in {_listed(cells)}; {_ADVICE}")
    if filled(cells) > 2:
        raise ValueError(f"line {line}: more than two columns need a header; add one, or {_ADVICE}, by number")
    firsts = [cells[0].strip() for _, cells in rows[start:]]
    if len(firsts) > 2 and firsts in ([str(base + i) for i in range(len(firsts))] for base in (0, 1)):
        raise ValueError(f"line {line}: the first column counts the rows; add a header, or pass --length-column 2")
    return start, Layout((0, 1), (), 2)


def layout_of(header: list[str], choices: Choices, *, images_only: bool) -> Layout:
    found = {role: _columns(header, role, choices) for role in ROLES}
    if "length" in choices or not (choices or images_only or found["width"] or found["height"]):
        roles: tuple[str, ...] = ("length",)
    else:
        roles = ("width", "height")
        # "caption_length" beside an image's size is something else, but "tokens" or "num_frames" may be the work.
        rivals = [header[i] for i in found["length"] if _words(header[i]) <= _WORDS["length"] | _COUNTED | _COUNT_WORDS]
        if rivals and found["width"] and found["height"] and not (choices or images_only):
            raise ValueError(f"both the image size and {_listed(rivals)} could give the work; {_ADVICE}")
    for role in roles:
        if len(found[role]) > 1:
            options = ", ".join(f"{header[i].strip()!r} (column {i + 1})" for i in found[role])
            raise ValueError(f"several columns could be the {role}: {options}; choose with --{role}-column")
        if not found[role]:
            wanted = f"column {choices[role]!r}" if role in choices else f"{role} column"
            raise ValueError(f"no {wanted} in {_listed(header)}; {_ADVICE}")
    columns = tuple(found[role][0] for role in roles)
    if len(set(columns)) < len(columns):
        raise ValueError(f"width and height need a column each, but both are {header[columns[0]].strip()!r}")
    return Layout(columns, tuple(header[column].strip() for column in columns), len(header))


def _find_header(rows: list[Row], choices: Choices, cells_a_row: int) -> tuple[int, Row] | None:
    """Titles may mention sizes too, so the header is the row with the most cells among those that do."""
    best, best_rank, data_since = None, (False, 0), False
    for index, (line, cells) in enumerate(rows):
        # numpy.savetxt writes its header as a comment, and "#" is also a name for a column of row numbers.
        if (commented := is_comment(cells)) and cells[0].strip() == "#" and filled(cells) > cells_a_row:
            cells = cells[1:]
        elif commented:
            cells = [cells[0].lstrip("# ") or "#", *cells[1:]]
        if not _names_sizes(cells, choices) or (commented and (filled(cells) != cells_a_row or cells_a_row == 1)):
            data_since |= any(map(is_number, cells))
            continue
        rank = (not commented, sum(bool(cell.strip()) for cell in cells))
        if rank > best_rank or (rank == best_rank and not data_since):
            best, best_rank, data_since = (index, (line, cells)), rank, False
    if best is None:
        return None
    # A row that comes after data of its own shape is a footer or a bad row; taking it would drop that data.
    for _, cells in rows[: best[0]]:
        numbers = sum(map(is_number, cells))
        if not is_comment(cells) and numbers >= min(2, cells_a_row) > 0 and filled(cells) == cells_a_row:
            return _find_header(rows[: best[0]], choices, cells_a_row)
    return best


def _names_sizes(cells: list[str], choices: Choices) -> bool:
    names = {_plain(name) for name in choices.values() if not name.isdecimal()}
    if names:
        return any(_plain(cell) in names for cell in cells)
    if any(map(is_number, cells)):  # In a row of data, a file name or a caption may contain any word.
        return {"width", "height"} <= set(map(_plain, cells))
    width, height, length = (_columns(cells, role, {}) for role in ROLES)
    if filled(cells) == 1:  # Any longer mention of a width is a title.
        return _plain(cells[0]) in _WORDS["width"] | _WORDS["height"] or bool(length and not width + height)
    return bool(width or height or length)


def _is_data(cells: list[str]) -> bool:
    first = cells[0].strip()
    return any(map(is_number, cells)) or bool(_MISSING.fullmatch(first) or re.fullmatch(r"[-+]?\d\S*|[\d\s]+", first))


def _columns(header: list[str], role: str, choices: Choices) -> list[int]:
    if (choice := choices.get(role)) is not None:
        if choice.isdecimal():
            return [int(choice) - 1] if 1 <= int(choice) <= len(header) else []
        return [index for index, cell in enumerate(header) if _plain(cell) == _plain(choice)]
    words = [_words(cell) for cell in header]
    found = [
        index
        for index, cell in enumerate(words)
        if cell & _WORDS[role] or (role == "length" and cell & _COUNTED and cell & {"count", "num"})
    ]
    # A lone letter is weak evidence: "time (h)" is no rival to "height".
    return [i for i in found if words[i] & _WORDS[role] - {"w", "h"} or len(words[i]) == 1] or found


def _words(cell: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", cell).lower()))


def _plain(cell: str) -> str:
    return " ".join(cell.casefold().split())


def _listed(cells: list[str]) -> str:
    return ", ".join(repr(cell.strip()[:40]) for cell in cells[:12]) + (", ..." if len(cells) > 12 else "")
