"""Checking a segment copy, choosing the widest unit that it can move, and launching it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import triton.language as tl
from torch import Tensor

from pymmperf.backend.cuda.launch import THREADS, VECTOR_BYTES, arithmetic_type, check_device, float_bits, launch
from pymmperf.backend.cuda.segment_kernel import copy_kernel
from pymmperf.backend.kernels import FLOATS, check_scalable

_Runs = npt.NDArray[np.int64]

_WORDS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# Four independent loads for each thread.
_UNITS_PER_PROGRAM = 4 * THREADS
_MAX_UNITS_IN_32_BITS = 1 << 31
_MAX_RUNS = 1 << 29  # The kernel counts the table's entries in 32 bits.
_FILL_ENTRIES = VECTOR_BYTES // 8


class _Layout(NamedTuple):
    """The source as [outer, rows, units of a row], with strides in units."""

    unit_bytes: int
    row_units: int
    strides: tuple[int, int, int]
    joined_rows: int
    """How many of the tensor's rows count as one."""


def copy_segments(
    x: Tensor, table: Tensor, dim: int, span: int, row_shape: Sequence[int], fill: float, scale: float
) -> Tensor:
    check_device("x", x)
    if not 0 <= dim < dim + span <= x.dim():
        raise IndexError(f"{span} dimensions from dim {dim} are outside shape {list(x.shape)}")
    if min(row_shape, default=0) < 0:
        raise ValueError(f"invalid row_shape {list(row_shape)}")
    check_scalable(x, scale)
    shape = tuple(x.shape)  # Slicing a torch.Size is slow, and a short copy is over before the host is done.
    outer, rows, inner = shape[:dim], math.prod(shape[dim : dim + span]), shape[dim + span :]
    target_rows = math.prod(row_shape)
    runs = _checked_runs(table, rows, target_rows)
    target = x.new_empty((*outer, *row_shape, *inner))
    if 0 in shape or not np.count_nonzero(runs[:, 2]):
        return target.fill_(fill)

    # A view, unless the dimensions of one of the three groups are not evenly spaced.
    source = x.resolve_conj().resolve_neg().reshape(math.prod(outer), rows, math.prod(inner))
    unit_bytes, row_units, strides, joined_rows = _widest_layout(source, runs, target_rows)
    keeps_type = scale != 1 or (unit_bytes == VECTOR_BYTES and x.dtype in FLOATS)
    word = x.dtype.to_real() if keeps_type else _WORDS_BY_SIZE[unit_bytes]
    uploaded = _upload(_fill_pattern(fill, x.dtype), runs if joined_rows == 1 else runs // joined_rows, x.device)
    units = target.nbytes // unit_bytes
    launch(
        copy_kernel,
        -(-units // _UNITS_PER_PROGRAM),
        *(_as_words(source, word, unit_bytes), _as_words(target, word, unit_bytes), uploaded, len(runs) + 1),
        *(units, target_rows // joined_rows, row_units, *strides, float_bits(scale)),
        INDEX=tl.uint32 if units < _MAX_UNITS_IN_32_BITS else tl.uint64,
        SCALED=scale != 1,
        WIDE=arithmetic_type(word),
        UNITS=_UNITS_PER_PROGRAM,
        WORDS=unit_bytes // word.itemsize,
    )
    return target


def _checked_runs(table: Tensor, source_rows: int, target_rows: int) -> _Runs:
    if table.dtype != torch.int64:
        raise TypeError(f"table must be int64, got {table.dtype}")
    if table.dim() != 2 or table.size(1) != 3 or table.size(0) > _MAX_RUNS or not table.is_cpu:
        raise ValueError(f"table must be [runs <= 2**29, 3] on the CPU, got {list(table.shape)} on {table.device}")
    runs = table.numpy()
    if len(runs) and not _is_plainly_valid(runs, source_rows, target_rows):
        _raise_for_any_bad_run(runs, source_rows, target_rows)
    return runs


def _is_plainly_valid(runs: _Runs, source_rows: int, target_rows: int) -> bool:
    """In as few NumPy calls as can be."""
    if np.bitwise_or.reduce(runs, axis=None) >> 62:  # Negative, or so large that a sum could overflow.
        return False
    sources, targets, lengths = runs[:, 0], runs[:, 1], runs[:, 2]
    ends = targets + lengths
    is_inside = ends[-1] <= target_rows and np.maximum.reduce(sources + lengths) <= source_rows
    return bool(is_inside and not np.count_nonzero(targets[1:] < ends[:-1]))


def _raise_for_any_bad_run(runs: _Runs, source_rows: int, target_rows: int) -> None:
    sources, targets, lengths = runs.T
    for verb, starts, rows in (("reads", sources, source_rows), ("writes", targets, target_rows)):
        if (is_outside := (np.minimum(starts, lengths) < 0) | (starts > rows - lengths)).any():
            i = is_outside.argmax()
            raise IndexError(f"run {i} {verb} {lengths[i]} rows from row {starts[i]} of {rows}")
    ends = targets + lengths
    if (overlaps := targets[1:] < ends[:-1]).any():
        i = overlaps.argmax()
        raise ValueError(
            f"run {i + 1} starts at target row {targets[i + 1]}, before the previous run's end at {ends[i]}"
        )


def _widest_layout(source: Tensor, runs: _Runs, target_rows: int) -> _Layout:
    element_bytes, width = source.element_size(), source.shape[2]
    outer_stride, row_stride, inner_stride = [
        stride if size > 1 else 0 for size, stride in zip(source.shape, source.stride(), strict=True)
    ]
    if width > 1 and inner_stride != 1:
        return _Layout(element_bytes, width, (outer_stride, row_stride, inner_stride), 1)
    max_elements = VECTOR_BYTES // element_bytes
    joined_rows = 1
    if row_stride == width and width % max_elements:
        # Narrow or odd rows, such as those of the last dim, are taken several at a time if every run allows it.
        joined_rows = math.gcd(max_elements, target_rows, int(np.bitwise_or.reduce(runs, axis=None)))
        width = row_stride = width * joined_rows
    address = source.data_ptr() // element_bytes
    unit = math.gcd(max_elements, width, outer_stride, row_stride, source.storage_offset(), address)
    return _Layout(unit * element_bytes, width // unit, (outer_stride // unit, row_stride // unit, 1), joined_rows)


def _as_words(tensor: Tensor, word: torch.dtype, unit_bytes: int) -> Tensor:
    """Triton takes only an address and a dtype from a tensor, and a view of one unit can be given any dtype."""
    if tensor.dtype == word:
        return tensor
    return tensor.as_strided((unit_bytes // tensor.element_size(),), (1,)).view(word)


def _fill_pattern(fill: float, dtype: torch.dtype) -> _Runs | int:
    if type(fill) is int and fill == 0 and dtype.itemsize > 1:  # In one 8-bit float, zero bits are not 0.
        return 0
    return torch.full((VECTOR_BYTES // dtype.itemsize,), fill, dtype=dtype, device="cpu").view(torch.int64).numpy()


def _upload(fill_pattern: _Runs | int, runs: _Runs, device: torch.device) -> Tensor:
    """The fill, an empty run at row 0, and the runs. From pinned memory, so that the host does not wait."""
    is_cuda = device.type == "cuda"
    if is_cuda and torch.cuda.is_current_stream_capturing():
        # A replay would read the pinned memory again, long after it has been reused.
        raise RuntimeError("the native segment copy cannot be captured in a CUDA graph")
    staged = torch.empty(_FILL_ENTRIES + 3 + runs.size, dtype=torch.int64, device="cpu", pin_memory=is_cuda)
    entries = staged.numpy()
    entries[:_FILL_ENTRIES] = fill_pattern
    entries[_FILL_ENTRIES : _FILL_ENTRIES + 3] = 0
    entries[_FILL_ENTRIES + 3 :] = runs.ravel()
    return staged.to(device, non_blocking=True)
