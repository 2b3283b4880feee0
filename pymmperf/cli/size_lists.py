"""Reading a list of image sizes or sequence lengths."""

import re
from array import array
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pymmperf._utils.text import printable, read_text
from pymmperf.cli.delimited import SAMPLE_ROWS, Row, find_separator, split_rows, split_unquoted
from pymmperf.cli.headers import Choices, Columns, filled, find_columns, is_comment, is_number, named_columns
from pymmperf.ops.checks import IntArray

_MAX_SIZE = 999_999_999
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


class SizeList(NamedTuple):
    sizes: IntArray
    """[items, 2] widths and heights, or [items, 1] lengths."""
    columns: Columns
    skipped_lines: list[int]
    """The titles and comments that hold a number, and so may have been meant as items."""


def read_size_list(
    path: Path,
    choices: Choices | None = None,
    *,
    images_only: bool = False,
    separator: str | None = None,
    quotes: bool | None = None,
) -> SizeList:
    """Any error is a ValueError of one line, which names the file, the line and the cause.

    `quotes` says whether a quote encloses a cell. With None it does, unless the rows can also be read without.
    """
    name = printable(path)
    try:
        text = read_text(path)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or error}") from None
    if len(re.findall(r"[\0-\x08]", text[:4096])) > 3:  # Scraped text has the odd control character.
        raise ValueError(f"{name} is not a text file; save a workbook as CSV in UTF-8, or unpack an archive")
    if re.match(r'\s*(\{\s*"|\[\s*[\[{\d])', text):
        raise ValueError(f"{name} looks like JSON; save the sizes as CSV, or give a data set to `pymmperf estimate`")
    # Joined files repeat their byte-order mark, and Python 3.10's csv refuses NUL.
    text = re.sub(r"\r\r?\n|\r", "\n", text).replace("\ufeff", "").replace("\0", "\ufffd").rstrip("\x1a")
    try:
        size_list = _read_rows(text, choices or {}, images_only, separator or find_separator(text), quotes)
    except ValueError as error:
        raise ValueError(f"{name}, {error}") from None
    if size_list is None:
        raise ValueError(f"{name} holds no image sizes" + ("" if images_only else " or lengths"))
    return size_list


def _read_rows(text: str, choices: Choices, images_only: bool, separator: str, quotes: bool | None) -> SizeList | None:
    rows = split_rows(text, separator, quotes=quotes is not False)
    head = list(islice(rows, SAMPLE_ROWS))
    if all(is_comment(row) and len(row.cells) == 1 for row in head):
        return None
    start, columns = find_columns(head, choices, images_only=images_only)
    skipped = [row.line for row in head[: start - bool(columns.names)] if any(map(is_number, row.cells))]
    # A row of units, or the rule of a Markdown table, may follow the header.
    unit = rf"[(\[]?({'px|pixels?' if len(columns.indices) == 2 else 'tokens|frames|patches'})[)\]]?|:?-{{2,}}:?"
    below = head[start].cells if start < len(head) else []
    start += all(i < len(below) and re.fullmatch(unit, below[i].strip().lower()) for i in columns.indices)

    values, last = array("q"), None
    for row in chain(head[start:], rows):
        if quotes is None and '"' in row.text and _hides_rows(row, columns, separator):
            raise ValueError(
                f"line {row.line}: the quotes here may enclose one cell, or be text in cells of their own; "
                "pass --quotes or --no-quotes"
            )
        try:
            if not row.text.startswith("# "):
                values.extend(_sizes(row.cells, columns, separator))
                last = row
                continue
        except ValueError as error:
            if not is_comment(row):
                if (repeated := _repeated_header(row.cells, columns, choices)) is None:
                    raise ValueError(f"line {row.line}: {error}") from None
                columns = repeated
                continue
        if any(is_number(cell.lstrip("# ")) for cell in row.cells):
            skipped.append(row.line)
    if last and _SUMMARY.fullmatch(label := last.cells[0].strip()):
        raise ValueError(f"line {last.line}: {label!r} looks like a summary, not an item; remove it")
    return last and SizeList(np.frombuffer(values, dtype=np.int64).reshape(-1, len(columns.indices)), columns, skipped)


def _hides_rows(row: Row, columns: Columns, separator: str) -> bool:
    """Whether two quotes join cells or lines that would be whole rows without them."""
    lines = row.text.strip("\n").split("\n")
    if len(lines) > 1 or len(row.cells) < columns.max_cells:
        ends = split_unquoted(lines[0], separator), split_unquoted(lines[-1], separator)
        with suppress(ValueError):
            return all(len(cells) >= columns.max_cells and _sizes(cells, columns, separator) for cells in ends)
    return False


def _sizes(cells: list[str], columns: Columns, separator: str) -> list[int]:
    if len(cells) != columns.max_cells:  # Empty cells at the end are harmless. Others may have shifted the columns.
        if filled(cells) > columns.max_cells:
            raise ValueError(
                f"{filled(cells)} cells where the list has {columns.max_cells}, separated by {separator!r}; quote text "
                "that contains it or pass --separator, and write numbers without thousands separators"
            )
        if separator == " " and len(cells) < columns.max_cells:
            raise ValueError(f"only {len(cells)} of {columns.max_cells} cells, and spaces do not show which is missing")
        cells = cells + [""] * (columns.max_cells - len(cells))
    return [_whole_number(cells[i], i, len(columns.indices) == 2) for i in columns.indices]


def _repeated_header(cells: list[str], columns: Columns, choices: Choices) -> Columns | None:
    """Joined files repeat their header, perhaps in another order."""
    names = [name.casefold() for name in columns.names]
    if names and [cells[i].strip().casefold() for i in columns.indices if i < len(cells)] == names:
        return columns
    with suppress(ValueError):
        other = named_columns(cells, choices, images_only=len(columns.indices) == 2)
        return other if [name.casefold() for name in other.names] == names else None
    return None


@lru_cache(maxsize=1 << 17)  # Sizes repeat, so few cells need parsing.
def _whole_number(cell: str, column: int, is_pixels: bool) -> int:
    cell = cell.strip()
    if re.fullmatch(r"\+?[1-9]\d{0,2}[.,]\d{3}( ?px)?", cell):
        raise ValueError(f"{cell!r} is ambiguous; save whole numbers without decimals or thousands separators")
    text = cell.removesuffix("px").rstrip() if is_pixels else cell
    if re.fullmatch(r"[1-9]\d{0,2}([\s'\u2019_.,])\d{3}(\1\d{3})*", text):
        text = re.sub(r"\D", "", text)
    value = float(text.replace(",", ".")) if re.fullmatch(r"\+?\d+([.,]\d*)?([eE][-+]?\d+)?", text) else -1.0
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if value > _MAX_SIZE:
        raise ValueError(f"{shown} is too large for a size; the limit is {_MAX_SIZE:,}")
    if value < is_pixels or not value.is_integer():
        expected = "a positive whole number of pixels" if is_pixels else "a length as a whole number"
        raise ValueError(f"expected {expected}, such as 1024, in column {column + 1}, got {shown}")
    return int(value)
