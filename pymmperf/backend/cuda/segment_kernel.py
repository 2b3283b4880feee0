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
    found = (row * 0).to(tl.int32)
    candidates = runs
    while candidates > 1:
        half = candidates // 2
        start = tl.load(table + (found + half) * 3 + 1).to(row.dtype)
        found = tl.where(start <= row, found + half, found)
        candidates -= half
    return table + found * 3


@triton.jit
def _source_of(
    unit: tl.tensor,
    table: tl.tensor,
    runs: tl.tensor,
    target_rows: tl.tensor,
    row_units: tl.tensor,
    outer_stride: tl.tensor,
    row_stride: tl.tensor,
    unit_stride: tl.tensor,
) -> tuple:
    """Where a unit of the target is in the source, and how many units its run has from there on; none in padding."""
    flat_row, column = unit // row_units, (unit % row_units).to(tl.int64)
    outer, row = flat_row // target_rows, flat_row % target_rows
    run = _run_of(row, table, runs)
    row_in_run = row.to(tl.int64) - tl.load(run + 1)
    source_unit = outer.to(tl.int64) * outer_stride + (tl.load(run) + row_in_run) * row_stride + column * unit_stride
    return source_unit, (tl.load(run + 2) - row_in_run) * row_units.to(tl.int64) - column


@triton.jit
def _scaled(values: tl.tensor, scale_bits: tl.tensor, SCALED: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    if SCALED:
        values = (values.to(WIDE) * from_float_bits(scale_bits, WIDE)).to(values.dtype)
    return values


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
    runs: tl.int32,
    units: tl.int64,
    target_rows: tl.int64,
    row_units: tl.int64,
    outer_stride: tl.int64,
    row_stride: tl.int64,
    unit_stride: tl.int64,
    scale_bits: tl.int64,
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
    first = tl.program_id(0).to(INDEX) * UNITS
    lane, word = tl.arange(0, UNITS)[:, None], tl.arange(0, WORDS)[None, :]
    places = target + first.to(tl.int64) * WORDS + (lane * WORDS + word)
    rows, width = target_rows.to(INDEX), row_units.to(INDEX)

    # Most programs lie within one run of dense rows, and one look-up serves all their units.
    first_source, remaining = _source_of(first, table, runs, rows, width, outer_stride, row_stride, unit_stride)
    if (remaining >= UNITS) & (row_stride == row_units) & (unit_stride == 1):
        whole = tl.load(source + first_source * WORDS + (lane * WORDS + word), cache_modifier=".cg")
        tl.store(places, _scaled(whole, scale_bits, SCALED, WIDE))
    else:
        unit = first + lane.to(INDEX)
        source_unit, left = _source_of(unit, table, runs, rows, width, outer_stride, row_stride, unit_stride)
        exists = unit < units.to(INDEX)
        is_copied = exists & (left > 0)
        # Past the L1 cache, which then keeps the table.
        values = tl.load(source + (source_unit * WORDS + word), mask=is_copied, cache_modifier=".cg")
        values = tl.where(is_copied, _scaled(values, scale_bits, SCALED, WIDE), tl.load(fill + word))
        tl.store(places, values, mask=exists)
