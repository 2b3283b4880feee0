"""Run tables in NumPy and the segment copy in plain torch. Tables and errors equal those of csrc/core."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pymmperf.ops.checks import INT64_MAX, IntArray, checked_total, first_true
from pymmperf.ops.lengths import starts_of

# A slice copy has a fixed cost, so many short runs go through one indexed copy instead.
_FEW_RUNS = 4
_LONG_RUN_BYTES = 256 << 10
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def take_table(starts: IntArray, lengths: IntArray, rows: int) -> tuple[IntArray, int]:
    if len(starts) != len(lengths):
        raise ValueError(f"starts has {len(starts)} entries, but lengths has {len(lengths)}")
    total = checked_total("lengths", lengths)
    if (i := first_true((starts < 0) | (starts > rows - lengths))) is not None:
        raise IndexError(f"starts[{i}] = {starts[i]} with lengths[{i}] = {lengths[i]} is outside the {rows} rows of x")
    return np.stack([starts, starts_of(lengths), lengths], axis=1), total


def _padded_starts(lengths: IntArray, length: int, left: bool) -> IntArray:
    if len(lengths) * length > INT64_MAX:
        raise ValueError(f"{len(lengths)} items of length {length} overflow int64")
    if (i := first_true(lengths > length)) is not None:
        raise ValueError(f"lengths[{i}] is {lengths[i]}, more than the padded length {length}")
    return np.arange(len(lengths), dtype=np.int64) * length + (length - lengths if left else 0)


def pad_table(lengths: IntArray, rows: int, length: int | None, left: bool) -> tuple[IntArray, int]:
    if (total := checked_total("lengths", lengths)) != rows:
        raise ValueError(f"lengths add up to {total}, but x has {rows} rows")
    if length is None:
        length = int(lengths.max(initial=0))
    return np.stack([starts_of(lengths), _padded_starts(lengths, length, left), lengths], axis=1), length


def unpad_table(lengths: IntArray, items: int, length: int, left: bool) -> tuple[IntArray, int]:
    if len(lengths) != items:
        raise ValueError(f"lengths has {len(lengths)} entries, but padded has {items} items")
    total = checked_total("lengths", lengths)
    return np.stack([_padded_starts(lengths, length, left), starts_of(lengths), lengths], axis=1), total


def reverse_table(table: Tensor) -> Tensor | None:
    """The table of the opposite copy, or None if runs overlap in the source, so that no copy can undo them."""
    runs = table.numpy()
    sources, targets, lengths = runs[runs[:, 2] > 0].T
    runs = np.stack([targets, sources, lengths], axis=1)[np.argsort(sources)]
    return None if (runs[:-1, 1] + runs[:-1, 2] > runs[1:, 1]).any() else torch.from_numpy(runs)


def _row_index(starts: IntArray, lengths: IntArray, device: torch.device) -> Tensor:
    index = torch.from_numpy(np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum()))
    if device.type in ("cuda", "npu") and len(index):  # A copy from unpinned memory would wait for the device.
        return index.pin_memory().to(device, non_blocking=True)
    return index.to(device)


def _with_rows(x: Tensor, dim: int, row_shape: Sequence[int]) -> list[int]:
    return [*x.shape[:dim], *row_shape, *x.shape[dim + 1 :]]


def _as_bits(x: Tensor) -> Tensor:
    """Indexing is not implemented for every dtype, but it is for an integer of each size."""
    return x.view(_INTEGERS_BY_SIZE.get(x.element_size(), x.dtype))


def copy_segments(
    x: Tensor, table: Tensor, dim: int, span: int, row_shape: Sequence[int], fill: float, scale: float
) -> Tensor:
    x = x.flatten(dim, dim + span - 1)
    sources, targets, lengths = table.numpy().T
    rows = math.prod(row_shape)
    has_padding = lengths.sum() < rows
    shape = _with_rows(x, dim, row_shape)
    result = x.new_empty(shape)
    target = result.view(_with_rows(x, dim, [rows]))

    if len(table) <= _FEW_RUNS or result.nbytes >= _LONG_RUN_BYTES * len(table):
        covered = 0
        for source_row, target_row, length in table.tolist():
            if target_row > covered:
                target.narrow(dim, covered, target_row - covered).fill_(fill)
            run, place = x.narrow(dim, source_row, length), target.narrow(dim, target_row, length)
            if scale == 1:
                place.copy_(run)
            else:
                torch.mul(run, scale, out=place)
            covered = target_row + length
        if rows > covered:
            target.narrow(dim, covered, rows - covered).fill_(fill)
        return result

    x = x.resolve_conj().resolve_neg()
    taken = x.new_empty(_with_rows(x, dim, [int(lengths.sum())])) if has_padding else target
    torch.index_select(_as_bits(x), dim, _row_index(sources, lengths, x.device), out=_as_bits(taken))
    if scale != 1:
        taken.mul_(scale)
    if has_padding:
        _as_bits(target.fill_(fill)).index_copy_(dim, _row_index(targets, lengths, x.device), _as_bits(taken))
    return result


def add_segments_back(gradient: Tensor, table: Tensor, dim: int, row_shape: Sequence[int], scale: float) -> Tensor:
    """The gradient of `take_segments` with overlapping runs, on either back end. 16-bit sums are made in fp32."""
    sources, _, lengths = table.numpy().T
    wide = gradient.float() if gradient.element_size() < 4 and not gradient.is_complex() else gradient
    total = wide.new_zeros(_with_rows(gradient, dim, row_shape))
    return total.index_add_(dim, _row_index(sources, lengths, wide.device), wide, alpha=scale).to(gradient.dtype)
