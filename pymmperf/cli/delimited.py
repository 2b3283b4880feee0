"""Splitting a text file into rows of cells, whatever its separator."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from pymmperf._utils.text_files import read_text

Row: TypeAlias = tuple[int, list[str]]
"""The line that a row starts on, and its cells."""

SAMPLE_ROWS = 200
# The comma is last, so that it loses a tie with a separator that stands between decimal commas.
_SEPARATORS = "\t;|,"
_LINE_END = re.compile(r"\r*\n|\r")


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?( ?px)?", cell.strip()) is not None


def read_rows(path: Path) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows that are not empty. Cells may end in spaces."""
    try:
        text = read_text(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
    if len(re.findall(r"[\0-\x08]", text[:4096])) > 3:  # Scraped text has the odd control character.
        raise ValueError(f"{path} is not a text file; save a workbook as CSV in UTF-8, or unpack an archive")
    if re.match(r'\s*(\{\s*"|\[\s*[\[{\d])', text):
        raise ValueError(f"{path} looks like JSON; save the sizes as CSV, one item a line")
    # Other columns may hold whole documents, far beyond csv's default limit.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    separator = _separator(text)
    return separator, _rows(path, text, separator)


def _lines(text: str, separator: str = "") -> Iterator[str]:
    """A block at a time, since a list of all lines is several times the size of the file."""
    start = 0
    while start < len(text):
        found = _LINE_END.search(text, start + (1 << 16))
        end = found.end() if found else len(text)
        # Not splitlines, which also breaks at characters that captions contain, such as U+2028.
        block = text[start:end].replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        # Joined files repeat their byte-order mark, and Python 3.10's csv refuses NUL.
        lines = block.replace("\ufeff", "").replace("\0", "\ufffd").removesuffix("\n").split("\n")
        for line in lines:
            yield (" ".join(line.split()) if separator == " " else line) + "\n"
        start = end


def _separator(text: str) -> str:
    sample = list(islice((line for line in _lines(text) if line.strip()), SAMPLE_ROWS))

    def score(separator: str) -> tuple[int, int]:
        rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        return sum(any(map(is_number, row)) for row in rows), sum(len(row) > 1 for row in rows)

    best = max(_SEPARATORS, key=score)
    # Titles and captions have spaces too, so spaces must explain far more of the numbers.
    return " " if score(" ")[0] > 2 * score(best)[0] else best


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(_lines(text, separator), delimiter=separator, skipinitialspace=True)
    again, lines_reread, line = _lines(text, separator), 0, 1
    try:
        for cells in reader:
            end = reader.line_num
            if end > line:
                # A stray quote swallows the rows after it, so a row of several lines must be quoted properly.
                lines = list(islice(again, line - 1 - lines_reread, end - lines_reread))
                next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
                lines_reread = end
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = end + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: a quote opens here and is not closed properly ({error})") from None
