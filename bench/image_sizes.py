"""Lists of image sizes, and the encoder work that they stand for."""

import codecs
import csv
import math
import re
from pathlib import Path

import numpy as np

_CELL_PIXELS, _MOST_CELLS, _PATCHES_PER_CELL = 28, 1280, 4
_WIDTH_NAMES, _HEIGHT_NAMES = ("width", "w"), ("height", "h")


def synthetic_sizes(count: int = 2000) -> np.ndarray:
    """[count, 2] widths and heights with a long tail: sides are log-normal around 450 pixels."""
    random = np.random.default_rng(0)
    side, aspect = random.lognormal(math.log(450), 0.6, count), random.lognormal(0.1, 0.2, count)
    return np.stack([side * aspect, side / aspect], axis=1).round().astype(np.int64)


def patches(width: int, height: int) -> int:
    """Qwen2.5-VL's count, with at most 1,280 cells of 28 pixels."""
    across, down = max(1, round(width / _CELL_PIXELS)), max(1, round(height / _CELL_PIXELS))
    shrink = max(1.0, math.sqrt(across * down / _MOST_CELLS))
    return _PATCHES_PER_CELL * min(_MOST_CELLS, max(1, int(across / shrink)) * max(1, int(down / shrink)))


def cost(patch_counts: np.ndarray) -> np.ndarray:
    """Linear layers plus full attention, in the proportion of Qwen2.5-VL's encoder."""
    return patch_counts + patch_counts**2 // 7680


def read_sizes(path: Path) -> np.ndarray:
    """[images, 2] from a delimited text file with `width` and `height` columns, or with just two columns."""
    raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").rstrip("\x1a").splitlines()
    delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in lines))
    if not any(delimiter in line for line in lines):
        delimiter, lines = " ", [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    # "#" starts a comment, but also a spreadsheet's error value such as #N/A, which must not vanish.
    rows = [(line, row) for line, row in rows if any(row) and not re.match(r"#(?![A-Z/0-9]+[!?]?$)", row[0])]

    header = next((index for index, (_, row) in enumerate(rows) if _size_columns(row)), None)
    columns = (0, 1) if header is None else _size_columns(rows[header][1])
    sizes = []
    for line, row in rows if header is None else rows[header + 1 :]:
        if header is None and any(row[2:]):
            raise ValueError(f"{path}, line {line}: more than two columns need a header that names width and height")
        if not _size_columns(row):  # Joined files repeat their header.
            sizes.append([_pixels(row[column] if column < len(row) else "", path, line) for column in columns])
    if not sizes:
        raise ValueError(f"{path} holds no image sizes; expected rows of width,height")
    return np.array(sizes, dtype=np.int64)


def _size_columns(row: list[str]) -> tuple[int, ...]:
    """Where a header row has width and height; empty for any other row."""
    words = [set(re.findall("[a-z]+", cell.lower())) for cell in row]
    found = [[i for i, cell in enumerate(words) if cell.intersection(names)] for names in (_WIDTH_NAMES, _HEIGHT_NAMES)]
    return (found[0][0], found[1][0]) if all(found) and found[0][0] != found[1][0] else ()


def _pixels(cell: str, path: Path, line: int) -> int:
    # Three zeros could be a thousands group, so "1.000" is refused rather than read as 1.
    is_number = re.fullmatch(r"\+?(\d{1,9}([.,]0{1,2})?|\d([.,]\d+)?[eE]\+?0?\d)", cell)
    pixels = float(cell.replace(",", ".")) if is_number else 0.0
    if pixels < 1 or not pixels.is_integer():
        raise ValueError(f"{path}, line {line}: expected a positive whole number of pixels, such as 1024, got {cell!r}")
    return int(pixels)
