"""Reading a list of image sizes or sequence lengths."""

import re
from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import numpy.typing as npt

from pymmperf.cli.delimited import SAMPLE_ROWS, Row, read_rows
from pymmperf.cli.headers import Choices, Layout, filled, find_layout, is_comment, layout_of

_LARGEST = 999_999_999
_CACHED_CELLS = 1 << 17
# Between the header and the data: a row of units, or the rule of a Markdown table.
_UNIT = re.compile(r"[(\[]?(px|pixels?|tokens|frames|patches)[)\]]?|:?-{2,}:?", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|(sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class SizeList:
    sizes: npt.NDArray[np.int64]
    """[items, 2] widths and heights, or [items, 1] lengths."""
    layout: Layout


def read_size_list(path: Path, choices: Choices | None = None, *, images_only: bool = False) -> SizeList:
    """Any fault is a ValueError of one line, which names the file, the line and the cause."""
    choices = choices or {}
    separator, rows = read_rows(path)
    first = list(islice(rows, SAMPLE_ROWS))
    nothing = ValueError(f"{path} holds no image sizes" + ("" if images_only else " or lengths"))
    if all(is_comment(cells) and len(cells) == 1 for _, cells in first):
        raise nothing
    try:
        start, layout = find_layout(first, choices, images_only=images_only)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None
    below = first[start][1] if start < len(first) else []
    if all(column < len(below) and _UNIT.fullmatch(below[column].strip()) for column in layout.columns):
        start += 1
    sizes = _read_values(path, chain(first[start:], rows), layout, choices, aligned=separator == " ")
    if len(sizes) == 0:
        raise nothing
    return SizeList(sizes, layout)


def _read_values(
    path: Path, rows: Iterable[Row], layout: Layout, choices: Choices, *, aligned: bool
) -> npt.NDArray[np.int64]:
    values, are_pixels = array("q"), len(layout.columns) == 2
    known: dict[str, int] = {}  # Sizes repeat, so few cells need parsing.
    last: Row = (0, [])
    for row in rows:
        line, cells = row
        if cells[0].startswith("# "):
            continue
        try:
            if len(cells) != layout.cells:
                cells = _fitted(cells, layout, aligned=aligned)
            found = []
            for column in layout.columns:
                if (value := known.get(cells[column])) is None:
                    value = _whole_number(cells[column].strip(), column, are_pixels=are_pixels)
                    if len(known) < _CACHED_CELLS:
                        known[cells[column]] = value
                found.append(value)
        except ValueError as error:
            if not is_comment(cells):
                if (repeated := _repeated_header(cells, layout, choices)) is None:
                    raise ValueError(f"{path}, line {line}: {error}") from None
                layout = repeated
            continue
        values.extend(found)
        last = row
    if last[1] and _SUMMARY.fullmatch(last[1][0].strip()):
        raise ValueError(f"{path}, line {last[0]}: {last[1][0].strip()!r} looks like a summary, not an item; remove it")
    return np.frombuffer(values, dtype=np.int64).reshape(-1, len(layout.columns))


def _fitted(cells: list[str], layout: Layout, *, aligned: bool) -> list[str]:
    """Empty cells at the end are harmless. Other differences may have shifted the columns."""
    if filled(cells) > layout.cells:
        raise ValueError(
            f"{filled(cells)} cells where the list has {layout.cells}; "
            "quote text that contains the separator, and write numbers without thousands separators"
        )
    if aligned and len(cells) < layout.cells:
        raise ValueError(f"only {len(cells)} of {layout.cells} cells, and spaces do not show which is missing")
    return cells + [""] * (layout.cells - len(cells))


def _repeated_header(cells: list[str], layout: Layout, choices: Choices) -> Layout | None:
    """Joined files repeat their header, perhaps in another order."""
    names = [name.casefold() for name in layout.names]
    if names and [cells[i].strip().casefold() for i in layout.columns if i < len(cells)] == names:
        return layout
    with suppress(ValueError):
        other = layout_of(cells, choices, images_only=len(layout.columns) == 2)
        if names and [name.casefold() for name in other.names] == names:
            return other
    return None


def _whole_number(cell: str, column: int, *, are_pixels: bool) -> int:
    if re.fullmatch(r"\+?[1-9]\d{0,2}[.,]\d{3}( ?px)?", cell):
        raise ValueError(f"{cell!r} is ambiguous; save whole numbers without decimals or thousands separators")
    text = re.sub(r"\s*px$", "", cell) if are_pixels else cell
    if re.fullmatch(r"[1-9]\d{0,2}([\s'\u2019_.,])\d{3}(\1\d{3})*", text):
        text = re.sub(r"\D", "", text)
    is_number = re.fullmatch(r"\+?\d+([.,]\d*)?([eE][-+]?\d+)?", text)
    value = float(text.replace(",", ".")) if is_number else -1.0
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if value > _LARGEST:
        raise ValueError(f"{shown} is too large for a size; the limit is {_LARGEST:,}")
    if value < (1 if are_pixels else 0) or not value.is_integer():
        expected = "a positive whole number of pixels" if are_pixels else "a length as a whole number"
        raise ValueError(f"expected {expected}, such as 1024, in column {column + 1}, got {shown}")
    return int(value)
