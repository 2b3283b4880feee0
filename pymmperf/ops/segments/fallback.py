"""Run tables in NumPy and the segment copy in plain torch. Tables and errors equal those of csrc/core."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pymmperf.backend.kernels import FLOATS
from pymmperf.ops.checks import INT64_MAX, IntArray, checked_total, first_true
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments import short_tables

# A slice has a fixed cost, so many short runs go through one indexed copy instead.
_LONG_RUN_BYTES = 256 << 10
_TINY = 1 << 13
_ROW_NUMBERS = array("i", range(_TINY))
_COMMON_DTYPES = {*FLOATS, torch.int32, torch.int64}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Run = Sequence[int]  # source row, target row, length


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA or NPU graph."""
    if x.is_cuda:
        return torch.cuda.is_current_stream_capturing()
    return not x.is_cpu and x.device.type == "npu" and torch.get_device_module("npu").is_current_stream_capturing()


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
    if table.shape[0] <= short_tables.MAX_RUNS:
        return short_tables.reverse_table(table)
    runs = table.numpy()
    sources, targets, lengths = runs[runs[:, 2] > 0].T
    runs = np.stack([targets, sources, lengths], axis=1)[np.argsort(sources)]
    return None if (runs[:-1, 1] + runs[:-1, 2] > runs[1:, 1]).any() else torch.from_numpy(runs)


def _row_numbers(starts: IntArray, lengths: IntArray) -> IntArray:
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def _index_for(x: Tensor, rows: IntArray) -> Tensor:
    index = torch.from_numpy(rows)
    if is_capturing(x):  # A replay would read the index again, long after its memory has been reused.
        raise RuntimeError("the gradient of overlapping segments cannot be captured in a graph")
    if x.device.type in ("cuda", "npu") and len(index):  # A copy from unpinned memory would be a host sync.
        return index.pin_memory().to(x.device, non_blocking=True)
    return index.to(x.device)


def _with_rows(x: Tensor, dim: int, row_shape: Sequence[int]) -> list[int]:
    return [*x.shape[:dim], *row_shape, *x.shape[dim + 1 :]]


def copy_segments(
    x: Tensor, table: Tensor, dim: int, span: int, row_shape: Sequence[int], fill: float, scale: float
) -> Tensor:
    if span > 1:
        x = x.flatten(dim, dim + span - 1)
    rows, count = math.prod(row_shape), table.shape[0]
    if count > short_tables.MAX_RUNS and not _has_long_runs(x, dim, rows, count) and not is_capturing(x):
        result = _by_index(x, table.numpy(), dim, rows, fill, scale)
    elif count > 2 and x.is_cpu and 0 < x.numel() <= _TINY and 0 < rows <= _TINY and x.dtype in _COMMON_DTYPES:
        result = _by_tiny_index(x, table.tolist(), dim, rows, fill, scale)
    else:
        result = _by_runs(x, table.tolist(), dim, rows, fill, scale)
    # Detached, because autograd forbids changing a view that a custom function made.
    return result if len(row_shape) == 1 else result.view(_with_rows(x, dim, row_shape)).detach()


def _has_long_runs(x: Tensor, dim: int, rows: int, count: int) -> bool:
    return x.nbytes * rows >= _LONG_RUN_BYTES * count * max(1, x.shape[dim])


def _by_runs(x: Tensor, runs: list[_Run], dim: int, rows: int, fill: float, scale: float) -> Tensor:
    has_padding = sum([length for _, _, length in runs]) < rows
    # Scaling after a cat is a second pass, which pays only for short runs.
    if has_padding or not runs or (scale != 1 and _has_long_runs(x, dim, rows, len(runs))):
        return _by_slices(x, runs, dim, rows, fill, scale)
    result = torch.cat(_views(x, runs, dim), dim).contiguous()
    return result if scale == 1 else result.mul_(scale)


def _views(x: Tensor, runs: list[_Run], dim: int) -> list[Tensor]:
    if dim == 0:
        return [x[source : source + length] for source, _, length in runs]
    return [x.narrow(dim, source, length) for source, _, length in runs]


def _by_slices(x: Tensor, runs: list[_Run], dim: int, rows: int, fill: float, scale: float) -> Tensor:
    result, covered = x.new_empty(_with_rows(x, dim, [rows])), 0
    sizes: list[int] = []
    for _, target, length in runs:
        sizes += target - covered, length
        covered = target + length
    places = result.split_with_sizes([*sizes, rows - covered], dim)
    for padding in places[::2] if result.nbytes > _LONG_RUN_BYTES else [result]:
        padding.fill_(fill)
    for place, run in zip(places[1::2], _views(x, runs, dim), strict=True):
        place.copy_(run) if scale == 1 else torch.mul(run, scale, out=place)
    return result


def _with_fill_row(x: Tensor, dim: int, fill: float, scale: float) -> Tensor:
    """Append the row that a gather reads for padding."""
    return torch.cat([x if scale == 1 else x * scale, x.new_full(_with_rows(x, dim, [1]), fill)], dim)


def _by_tiny_index(x: Tensor, runs: list[_Run], dim: int, rows: int, fill: float, scale: float) -> Tensor:
    """Joining slices of the row numbers costs less than making the views that a cat needs."""
    index = array("i")
    for source, _, length in runs:
        index += _ROW_NUMBERS[source : source + length]
    if len(index) < rows:
        index = array("i", [x.shape[dim]]) * rows
        for source, target, length in runs:
            index[target : target + length] = _ROW_NUMBERS[source : source + length]
        x, scale = _with_fill_row(x, dim, fill, scale), 1
    result = x.index_select(dim, torch.frombuffer(index, dtype=torch.int32))
    return result if scale == 1 else result.mul_(scale)


def _by_index(x: Tensor, runs: IntArray, dim: int, rows: int, fill: float, scale: float) -> Tensor:
    """One gather. A scatter of 1-byte or 2-byte integers would run on an NPU's slow AI CPU."""
    sources, targets, lengths = runs.T
    index = _row_numbers(sources, lengths)
    if len(index) < rows:
        index, copied = np.full(rows, x.shape[dim]), index
        index[_row_numbers(targets, lengths)] = copied
        x, scale = _with_fill_row(x, dim, fill, scale), 1
    # Indexing is not implemented for every dtype, but it is for an integer of each size.
    bits = x.resolve_conj().resolve_neg().view(_INTEGERS_BY_SIZE.get(x.element_size(), x.dtype))
    result = x.new_empty(_with_rows(x, dim, [rows]))
    torch.index_select(bits, dim, _index_for(x, index), out=result.view(bits.dtype))
    return result if scale == 1 else result.mul_(scale)


def add_segments_back(gradient: Tensor, table: Tensor, dim: int, row_shape: Sequence[int], scale: float) -> Tensor:
    """The gradient of `take_segments` with overlapping runs, on either back end. 16-bit sums are made in fp32."""
    sources, _, lengths = table.numpy().T
    wide = gradient.float() if gradient.element_size() < 4 and not gradient.is_complex() else gradient
    total = wide.new_zeros(_with_rows(gradient, dim, row_shape))
    index = _index_for(wide, _row_numbers(sources, lengths))
    return total.index_add_(dim, index, wide, alpha=scale).to(gradient.dtype)
