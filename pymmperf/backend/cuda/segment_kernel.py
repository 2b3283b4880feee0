"""The segment copy in Triton.

The target is a flat list of *units*: pieces of up to 16 bytes that never cross a row. Programs take equal shares of
it, however uneven the runs are, and each unit looks up its own run. So every byte is written once, padding included.
"""

import triton
import triton.language as tl

from pymmperf.backend.cuda.launch import from_float_bits


@triton.jit
def _run_of(row: tl.tensor, table: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The address of the last run that starts at or before each target row. The first starts at row 0."""
    found = tl.zeros(row.shape, tl.int32)
    candidates = runs
    while candidates > 1:
        half = candidates // 2
        start = tl.load(table + (found + half) * 3 + 1).to(row.dtype)
        found = tl.where(start <= row, found + half, found)
        candidates -= half
    return table + found * 3


@triton.jit(
    do_not_specialize=[
        "runs",
        "units",
        "target_rows",
        "row_units",
        "outer_stride",
        "row_stride",
        "unit_stride",
        "scale_bits",
    ]
)
def copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    uploaded: tl.tensor,
    runs: tl.tensor,
    units: tl.tensor,
    target_rows: tl.tensor,
    row_units: tl.tensor,
    outer_stride: tl.tensor,
    row_stride: tl.tensor,
    unit_stride: tl.tensor,
    scale_bits: tl.tensor,
    INDEX: tl.constexpr,
    SCALED: tl.constexpr,
    WIDE: tl.constexpr,
    UNITS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program writes UNITS units of WORDS words. Strides count units. `uploaded` is 16 bytes of fill, then the table.

    INDEX numbers the target's units, in 32 bits if they are enough, since 64-bit division is slow.
    Offsets into memory always have 64.
    """
    fill, table = uploaded.to(source.dtype), uploaded + 2
    unit = tl.program_id(0).to(INDEX) * UNITS + tl.arange(0, UNITS).to(INDEX)[:, None]
    flat_row, column = unit // row_units.to(INDEX), unit % row_units.to(INDEX)
    outer, row = flat_row // target_rows.to(INDEX), flat_row % target_rows.to(INDEX)

    run = _run_of(row, table, runs)
    row_in_run = row.to(tl.int64) - tl.load(run + 1)
    exists = unit < units.to(INDEX)
    is_copied = exists & (row_in_run < tl.load(run + 2))
    source_row = tl.load(run) + row_in_run
    source_unit = outer.to(tl.int64) * outer_stride + source_row * row_stride + column.to(tl.int64) * unit_stride

    word = tl.arange(0, WORDS)[None, :]
    # Past the L1 cache, which then keeps the table.
    values = tl.load(source + (source_unit * WORDS + word), mask=is_copied, cache_modifier=".cg")
    if SCALED:
        values = (values.to(WIDE) * from_float_bits(scale_bits, WIDE)).to(values.dtype)
    values = tl.where(is_copied, values, tl.load(fill + word))
    tl.store(target + (unit.to(tl.int64) * WORDS + word), values, mask=exists)
