"""Splitting a text file into rows of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

SAMPLE_ROWS = 200


class Row(NamedTuple):
    line: int
    cells: list[str]
    text: str
    """The row as it stands in the file, with its quotes. It may have several lines."""


def _lines(text: str) -> Iterator[str]:
    # Not splitlines, which copies the whole text and also breaks at characters that captions contain.
    return (found[0] for found in re.finditer(r".*\n|.+", text))


def find_separator(text: str) -> str:
    from clevercsv import Detector

    # Only the rows of sizes matter. So prose and lists become a letter, and the top, with any titles, is left out.
    sample = "".join(islice(filter(str.strip, _lines(text)), SAMPLE_ROWS))
    lines = re.sub(r'"[^"]*"|\[[^][\n]*]|[^\W\d]+( +[^\W\d]+)*', "a", sample).split("\n")
    dialect = Detector().detect("\n".join(lines[(len(lines) - 1) // 4 :]), delimiters=list(",;\t| "))
    return (dialect and dialect.delimiter) or ","


def split_rows(text: str, separator: str, *, quotes: bool) -> Iterator[Row]:
    """Yield the rows that are not blank. Cells may have spaces around them."""
    # Other columns may hold whole documents, far beyond csv's default limit.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = enumerate(_lines(text), 1)

    def continuation(taken: list[str]) -> Iterator[str]:
        for _, more in lines:
            taken.append(more)
            yield more

    for number, line in lines:
        if not quotes or '"' not in line or line.startswith("# "):
            cells = split_unquoted(line, separator)
        else:
            taken = [" ".join(line.split()) + "\n" if separator == " " else line]
            cells = next(csv.reader(chain(taken[:], continuation(taken)), delimiter=separator, skipinitialspace=True))
            line = "".join(taken)
            try:
                if len(taken) > 1:  # A stray quote swallows the rows after it, so these lines must be quoted properly.
                    next(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error:
                raise ValueError(
                    f"line {number}: a quote opens here and is not closed properly; if it is text, pass --no-quotes"
                ) from None
        if any(map(str.strip, cells)):
            yield Row(number, cells, line)


def split_unquoted(line: str, separator: str) -> list[str]:
    return line.split(None if separator == " " else separator)
