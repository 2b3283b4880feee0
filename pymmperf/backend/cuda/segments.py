"""Checking a segment copy, choosing the widest unit that it can move, and launching it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import triton.language as tl
from torch import Tensor

from pymmperf.backend.cuda.launch import (
    THREADS,
    VECTOR_BYTES,
    arithmetic_type,
    check_device,
    current_stream,
    float_bits,
    launch,
    relaunch,
)
from pymmperf.backend.cuda.segment_kernel import copy_kernel
from pymmperf.backend.kernels import FLOATS, check_scalable

_Runs = npt.NDArray[np.int64]

_WORDS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# Four independent loads for each thread.
_UNITS_PER_PROGRAM = 4 * THREADS
_MAX_UNITS_IN_32_BITS = 1 << 31
_MAX_RUNS = 1 << 29  # The kernel counts the table's entries in 32 bits.
_FILL_ENTRIES = VECTOR_BYTES // 8
# Each kept plan holds its table on the GPU, so together they take at most 12 MiB.
_MAX_KEPT_PLANS, _MAX_KEPT_RUNS = 64, 8192

_compiled: dict[tuple[Any, ...], Any] = {}  # By _Plan.variant.


class _Layout(NamedTuple):
    """The source as [outer, rows, units of a row], with strides in units."""

    unit_bytes: int
    row_units: int
    strides: tuple[int, int, int]
    joined_rows: int
    """How many of the tensor's rows count as one."""


class _Plan(NamedTuple):
    """All of a launch but the addresses of source and target."""

    programs: int
    word: torch.dtype
    unit_bytes: int
    uploaded: Tensor
    scalars: tuple[int, ...]
    constants: dict[str, Any]
    variant: tuple[Any, ...]
    """Launches with equal variants run the same compiled kernel."""


def copy_segments(
    x: Tensor, table: Tensor, dim: int, span: int, row_shape: Sequence[int], fill: float, scale: float
) -> Tensor:
    check_device("x", x)
    shape, device = tuple(x.shape), x.device  # Slicing a torch.Size is slow.
    if not 0 <= dim < dim + span <= len(shape):
        raise IndexError(f"{span} dimensions from dim {dim} are outside shape {list(shape)}")
    if row_shape and min(row_shape) < 0:
        raise ValueError(f"invalid row_shape {list(row_shape)}")
    check_scalable(x, scale)
    runs = _as_runs(table)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        # A replay would read the table again, long after its memory has been reused.
        raise RuntimeError("the native segment copy cannot be captured in a CUDA graph")

    outer, inner = shape[:dim], shape[dim + span :]
    sizes = math.prod(outer), math.prod(shape[dim : dim + span]), math.prod(inner)
    source, strides = x, (sizes[1] * sizes[2], sizes[2], 1)
    if not x.is_contiguous() or x.is_conj() or x.is_neg():
        # A view, unless the dimensions of one of the three groups are not evenly spaced.
        source = x.resolve_conj().resolve_neg().reshape(sizes)
        strides = (source.stride(0), source.stride(1), source.stride(2))
    address, stream = source.data_ptr(), current_stream(device)
    offsets = address % VECTOR_BYTES, source.storage_offset() % VECTOR_BYTES
    # The text of the numbers tells 0.0 from -0.0, which are equal as keys.
    plan = (_plan if len(runs) <= _MAX_KEPT_RUNS else _plan.__wrapped__)(
        *(runs.tobytes(), sizes, strides, offsets, x.dtype, math.prod(row_shape)),
        *(fill, scale, device, (stream, repr(fill), repr(scale))),
    )
    target = torch.empty((*outer, *row_shape, *inner), dtype=x.dtype, device=device)
    if plan is None:
        return target.fill_(fill)
    if (compiled := _compiled.get(plan.variant)) is not None:
        addresses = address, target.data_ptr(), plan.uploaded.data_ptr()
        relaunch(compiled, plan.programs, device, stream, *addresses, *plan.scalars, *plan.constants.values())
    else:
        words = [_as_words(tensor, plan.word, plan.unit_bytes) for tensor in (source, target)]
        compiled = launch(copy_kernel, plan.programs, *words, plan.uploaded, *plan.scalars, **plan.constants)
        _compiled[plan.variant] = compiled
    return target


@lru_cache(maxsize=_MAX_KEPT_PLANS)
def _plan(
    table: bytes,
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int],
    offsets: tuple[int, int],
    dtype: torch.dtype,
    target_rows: int,
    fill: float,
    scale: float,
    device: torch.device,
    also_keyed_by: object,
) -> _Plan | None:
    """Check and upload a table, or return None if nothing is copied. A plan serves only the stream that made it."""
    runs = np.frombuffer(table, dtype=np.int64).reshape(-1, 3)
    if len(runs) and not _is_plainly_valid(runs, sizes[1], target_rows):
        _raise_for_any_bad_run(runs, sizes[1], target_rows)
    if 0 in sizes or not np.count_nonzero(runs[:, 2]):
        return None
    unit_bytes, row_units, strides, joined = _widest_layout(sizes, strides, offsets, dtype.itemsize, runs, target_rows)
    keeps_type = scale != 1 or (unit_bytes == VECTOR_BYTES and dtype in FLOATS)
    word = dtype.to_real() if keeps_type else _WORDS_BY_SIZE[unit_bytes]
    uploaded = _upload(_fill_pattern(fill, dtype), runs if joined == 1 else runs // joined, device)
    units = sizes[0] * (target_rows // joined) * row_units
    is_short = units < _MAX_UNITS_IN_32_BITS
    scalars = len(runs) + 1, units, target_rows // joined, row_units, *strides, float_bits(scale)
    constants = {
        "INDEX": tl.uint32 if is_short else tl.uint64,
        "SCALED": scale != 1,
        "WIDE": arithmetic_type(word),
        "UNITS": _UNITS_PER_PROGRAM,
        "WORDS": unit_bytes // word.itemsize,
    }
    variant = device, word, unit_bytes, is_short, scale != 1, offsets[0] == 0
    return _Plan(-(-units // _UNITS_PER_PROGRAM), word, unit_bytes, uploaded, scalars, constants, variant)


def _as_runs(table: Tensor) -> _Runs:
    if table.dtype != torch.int64:
        raise TypeError(f"table must be int64, got {table.dtype}")
    shape = table.shape
    if len(shape) != 2 or shape[1] != 3 or shape[0] > _MAX_RUNS or not table.is_cpu:
        raise ValueError(f"table must be [runs <= 2**29, 3] on the CPU, got {list(shape)} on {table.device}")
    return table.numpy()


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


def _widest_layout(
    sizes: Sequence[int], strides: Sequence[int], offsets: tuple[int, int], element_bytes: int, runs: _Runs, rows: int
) -> _Layout:
    """The `offsets` are the source's address in bytes and its storage offset in elements. The target has `rows`."""
    width = sizes[2]
    outer_stride, row_stride, inner_stride = [
        stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)
    ]
    if width > 1 and inner_stride != 1:
        return _Layout(element_bytes, width, (outer_stride, row_stride, inner_stride), 1)
    max_elements = VECTOR_BYTES // element_bytes
    joined_rows = 1
    if row_stride == width and width % max_elements:
        # Narrow or odd rows, such as those of the last dim, are taken several at a time if every run allows it.
        joined_rows = math.gcd(max_elements, rows, int(np.bitwise_or.reduce(runs, axis=None)))
        width = row_stride = width * joined_rows
    unit = math.gcd(max_elements, width, outer_stride, row_stride, offsets[0] // element_bytes, offsets[1])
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
    size = _FILL_ENTRIES + 3 + runs.size
    staged = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    entries = staged.numpy()
    entries[:_FILL_ENTRIES] = fill_pattern
    entries[_FILL_ENTRIES : _FILL_ENTRIES + 3] = 0
    entries[_FILL_ENTRIES + 3 :] = runs.ravel()
    return staged.to(device, non_blocking=True)
