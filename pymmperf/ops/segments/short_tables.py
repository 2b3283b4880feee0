"""The fallback's tables of a few runs, in plain Python: NumPy's fixed costs would be several times a small copy.

Each builder returns None unless its arguments are short and plainly valid. The NumPy builder then names the error.
"""

from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_RUNS = 64
_MAX_ROWS = 1 << 50


def _short_list(values: Any) -> Any:
    if type(values) is Tensor:
        return (
            values.tolist()
            if values.dtype is torch.int64 and values.dim() == 1 and values.numel() <= MAX_RUNS
            else None
        )
    is_short = type(values) in (list, tuple) and len(values) <= MAX_RUNS
    return values if is_short and set(map(type, values)) == {int} else None


def _as_table(entries: list[int]) -> Tensor:
    return torch.from_numpy(np.ndarray((len(entries) // 3, 3), np.int64, array("q", entries)))


def take_table(starts: Any, lengths: Any, rows: int) -> tuple[Tensor, int] | None:
    starts, lengths, total = _short_list(starts), _short_list(lengths), 0
    if not starts or not lengths or len(starts) != len(lengths) or rows > _MAX_ROWS:
        return None
    entries: list[int] = []
    for start, length in zip(starts, lengths, strict=True):
        if not 0 <= start <= start + length <= rows:
            return None
        entries += start, total, length
        total += length
    return _as_table(entries), total


def _padded_table(lengths: list[int], length: int, left: bool, pads: bool) -> Tensor | None:
    if min(lengths) < 0 or not max(lengths) <= length <= _MAX_ROWS:
        return None
    entries: list[int] = []
    packed = 0
    for item, own in enumerate(lengths):
        padded = (item + 1) * length - own if left else item * length
        entries += (packed, padded, own) if pads else (padded, packed, own)
        packed += own
    return _as_table(entries)


def pad_table(lengths: Any, rows: int, length: int | None, left: bool) -> tuple[Tensor, int] | None:
    if not (lengths := _short_list(lengths)) or sum(lengths) != rows:
        return None
    length = max(lengths) if length is None else length
    return None if (table := _padded_table(lengths, length, left, pads=True)) is None else (table, length)


def unpad_table(lengths: Any, items: int, length: int, left: bool) -> tuple[Tensor, int] | None:
    if not (lengths := _short_list(lengths)) or len(lengths) != items:
        return None
    return None if (table := _padded_table(lengths, length, left, pads=False)) is None else (table, sum(lengths))


def reverse_table(table: Tensor) -> Tensor | None:
    """Here None means that runs overlap in the source."""
    entries: list[int] = []
    covered = 0
    for source, target, length in sorted(table.tolist()):
        if length:
            if source < covered:
                return None
            entries += target, source, length
            covered = source + length
    return _as_table(entries)
