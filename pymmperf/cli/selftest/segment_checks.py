"""The segment copy against the fallback, bit for bit."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pymmperf.cli.selftest.device_under_test import Check, DeviceUnderTest, MismatchError, expect_same_bits
from pymmperf.ops.segments import fallback

Runs = Sequence[tuple[int, int, int]]  # source row, target row, length

# From 12 rows to 16: out of order, overlapping in the source, one empty, with gaps before, between and after.
_RUNS = [(7, 1, 5), (3, 6, 0), (0, 6, 1), (5, 9, 4), (2, 13, 1)]
_SOURCE_ROWS, _TARGET_ROWS = 12, 16
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_FILLS: dict[torch.dtype, list[complex]] = {
    torch.bool: [True],
    torch.int8: [-3],
    torch.int32: [-100],
    torch.int64: [-100, 2**62 + 1],
    torch.float16: [0.1, -math.inf],
    torch.bfloat16: [0.1, -0.0],
    torch.float32: [0.1, math.inf],
    torch.complex64: [1.5 - 2j],
}


def checks(dut: DeviceUnderTest) -> Iterator[Check]:
    for size, dtype in _BY_SIZE.items():
        if size <= 8 or dut.kernels.has_float64:
            yield f"copy: {size}-byte elements, aligned and unaligned rows", partial(_widths, dut, dtype)
    yield "copy: every dim", partial(_dims, dut)
    yield "copy: strided sources", partial(_strides, dut)
    yield "copy: fills", partial(_fills, dut)
    for dtype, name in {**dut.floats(), torch.complex64: "complex64"}.items():
        yield f"copy: scaled {name}", partial(_scaled, dut, dtype)
    yield "copy: empty sources, targets and tables", partial(_empties, dut)
    yield "copy: many short runs", partial(_short_runs, dut)
    yield "copy: long runs and wide rows", partial(_long_runs, dut)


def as_table(runs: Runs) -> Tensor:
    return torch.tensor(runs, dtype=torch.int64).view(-1, 3)


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def _compare(
    dut: DeviceUnderTest,
    stored: Tensor,
    runs: Runs = _RUNS,
    row_shape: Sequence[int] = (_TARGET_ROWS,),
    *,
    view: Callable[[Tensor], Tensor] = lambda x: x,
    dim: int = 0,
    span: int = 1,
    fill: Any = 0,
    scale: float = 1.0,
) -> None:
    """The source is a `view` of what is `stored`, taken on the device, since moving a view would change its strides."""
    arguments = as_table(runs), dim, span, list(row_shape), fill, scale
    expected, on_device = fallback.copy_segments(view(stored), *arguments), dut.put(stored)
    source = view(on_device)
    what = f"{source.dtype} {list(source.shape)} with strides {list(source.stride())}, dim {dim}, fill {fill}"
    # The result is likely to reuse this memory, in which a row that was never written will not look like padding.
    dut.put(torch.full((expected.nbytes,), 0xA5, dtype=torch.uint8))
    actual = dut.kernels.copy_segments(source, *arguments)
    if actual.device != on_device.device or not actual.is_contiguous():
        raise MismatchError(f"{what}: the result is on {actual.device} with strides {list(actual.stride())}")
    expect_same_bits(what, actual, expected)
    expect_same_bits(f"the source, {what}", on_device, stored)


def _widths(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    for width in (1, 3, 33, 64, 1176):
        _compare(dut, _random(dtype, _SOURCE_ROWS, width))
    _compare(dut, _random(dtype, _SOURCE_ROWS))
    _compare(dut, _random(dtype, _SOURCE_ROWS * 64 + 1), view=lambda x: x[1:].view(_SOURCE_ROWS, 64))


def _dims(dut: DeviceUnderTest) -> None:
    for dim in range(3):
        shape = [_SOURCE_ROWS if axis == dim else 3 + 2 * axis for axis in range(3)]
        _compare(dut, _random(torch.float32, *shape), row_shape=(2, 8), dim=dim)
        _compare(dut, _random(torch.bfloat16, *shape[:dim], 3, 4, *shape[dim + 1 :]), dim=dim, span=2)


def _strides(dut: DeviceUnderTest) -> None:
    views: list[tuple[int, Callable[[Tensor], Tensor]]] = [
        (0, lambda x: x[:_SOURCE_ROWS, 0, 3:20]),
        (0, lambda x: x[::2, 1]),
        (0, lambda x: x[:_SOURCE_ROWS, :, ::2]),
        (0, lambda x: x.transpose(0, 2)[:_SOURCE_ROWS]),
        (0, lambda x: x[:1].expand(_SOURCE_ROWS, -1, -1)),
        (1, lambda x: x.transpose(0, 1)[:, _SOURCE_ROWS:]),
        (2, lambda x: x[1::3, :, 5:17]),
    ]
    for dim, view in views:
        _compare(dut, _random(torch.float16, 2 * _SOURCE_ROWS, 3, 32), view=view, dim=dim, fill=1.0)
    _compare(dut, _random(torch.int64, 3, 6, 5), view=lambda x: x[:, 1:5], span=2)


def _fills(dut: DeviceUnderTest) -> None:
    for dtype, fills in _FILLS.items():
        for fill in fills:
            for width in (5, 64):
                _compare(dut, _random(dtype, _SOURCE_ROWS, width), fill=fill)


def _scaled(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    for width, scale in ((1, 0.25), (37, -1 / 3), (1024, 1 / 3)):
        _compare(dut, _random(dtype, _SOURCE_ROWS, width), fill=2.0, scale=scale)
    _compare(dut, _random(dtype, 7, _SOURCE_ROWS), view=lambda x: x.T, scale=3.0)
    if not dtype.is_complex:
        _compare(dut, _random(dtype, _SOURCE_ROWS, 5).sign() * torch.finfo(dtype).max, scale=2.0)  # It overflows.


def _empties(dut: DeviceUnderTest) -> None:
    _compare(dut, _random(torch.float32, 4, 5), [], (0,))
    _compare(dut, _random(torch.float32, 4, 5), [], (3,), fill=7.0)
    _compare(dut, _random(torch.float32, 4, 5), [(4, 0, 0), (0, 3, 0)], (3,), fill=7.0)
    _compare(dut, _random(torch.float32, 0, 5), [(0, 0, 0), (0, 2, 0)], (2, 2), fill=7.0)
    _compare(dut, _random(torch.float32, _SOURCE_ROWS, 0))
    _compare(dut, _random(torch.float32, 0, _SOURCE_ROWS, 5), dim=1)


def _short_runs(dut: DeviceUnderTest) -> None:
    count, rows = 1500, 400
    sources, lengths, gaps = torch.randint(rows - 3, (count,)), torch.randint(4, (count,)), torch.randint(2, (count,))
    ends = (lengths + gaps).cumsum(0)
    runs = torch.stack([sources, ends - lengths, lengths], dim=1).tolist()
    for dtype, width in ((torch.int64, 1), (torch.bfloat16, 7), (torch.bfloat16, 64)):
        _compare(dut, _random(dtype, rows, width), runs, (int(ends[-1]),), fill=-1)


def _long_runs(dut: DeviceUnderTest) -> None:
    """Longer than an on-chip buffer, and enough for every core to have a part."""
    runs = [(301, 0, 299), (0, 400, 301)]
    _compare(dut, _random(torch.bfloat16, 600, 1024), runs, (720,), fill=1.0)
    _compare(dut, _random(torch.bfloat16, 600, 515), runs, (701,), scale=1 / 3)
    _compare(dut, _random(torch.uint8, 2, 300_007), [(1, 0, 1), (0, 2, 1)], (3,), fill=9)
