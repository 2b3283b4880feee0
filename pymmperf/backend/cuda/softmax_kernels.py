"""The softmax cross-entropy pair in Triton. csrc/ops/schemas.cpp defines what the two compute.

A row's *body* starts and ends on a multiple of 16 logits from the tensor's start, so it is moved in whole vectors
whatever the vocabulary and the stride. The up to 15 logits on either side are its *edges*.

The loops are `while` loops because `range` over a run-time bound fails in older interpreters with a new NumPy.
"""

import triton
import triton.language as tl

from pymmperf.backend.cuda.launch import from_float_bits


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    # In fp32, exp2 is one instruction, where exp spends three more on denormal results.
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * 1.4426950408889634)


@triton.jit
def _floored(x: tl.tensor) -> tl.tensor:
    """Finite, so that its product with an exp of 0 is 0."""
    return tl.maximum(x, -1000.0)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Lambert's continued fraction near 0, where the form with an exponential would cancel its digits."""
    DEPTH: tl.constexpr = 9 if x.dtype == tl.float64 else 4
    square = x * x
    upper = tl.full(x.shape, 2 * DEPTH + 1, x.dtype)
    lower = tl.full(x.shape, 1, x.dtype)
    for level in tl.static_range(DEPTH):
        upper, lower = (2 * (DEPTH - level) - 1) * upper + square * lower, upper
    decay = _exp(-2 * tl.abs(x))
    is_near = tl.abs(x) < 0.75
    return tl.where(is_near, x * lower, tl.where(x < 0, decay - 1, 1 - decay)) / tl.where(is_near, upper, 1 + decay)


@triton.jit
def _read(places: tl.tensor, mask: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tuple:
    """The capped logits, which are 0 where masked, and the slope of the cap."""
    z = tl.load(places, mask=mask, other=0.0).to(cap.dtype)
    slope = tl.full(z.shape, 1, z.dtype)
    if CAPPED:
        squashed = _tanh(z * (1 / cap))
        z, slope = squashed * cap, 1 - squashed * squashed
    return z, slope


@triton.jit
def _locate(row: tl.tensor, row_stride: tl.tensor, columns: tl.tensor) -> tuple:
    """The offsets of a row and of its body, the columns before the body, and those in it."""
    start = row.to(tl.int64) * row_stride
    body_start = (start + 15) // 16 * 16
    before = (body_start - start).to(tl.int32)
    return start, body_start, before, tl.maximum(columns - before, 0) // 16 * 16


@triton.jit
def _edge_columns(before: tl.tensor, body: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Those from `columns` on do not exist. With one for each thread, no two threads hold the same logit."""
    lane = tl.arange(0, THREADS)
    return tl.where(lane < before, lane, lane + body)


@triton.jit
def _label_column(labels: tl.tensor, row: tl.tensor, columns: tl.tensor) -> tl.tensor:
    label = tl.load(labels + row)
    return tl.where((label >= 0) & (label < columns), label, -1).to(tl.int32)


@triton.jit(do_not_specialize=["row_stride", "columns", "cap_bits"])
def statistics_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    cap_bits: tl.tensor,
    WIDE: tl.constexpr,
    LOWEST: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    THREADS: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program reads one row, in tiles of [VECTORS, WIDTH].

    Each vector of the tile has its own running peak and sums, so threads exchange nothing until the row ends.
    """
    row, cap = tl.program_id(0), from_float_bits(cap_bits, WIDE)
    start, body_start, before, body = _locate(row, row_stride, columns)
    peaks = tl.full([VECTORS], LOWEST, WIDE)  # Finite, so that a tile of -inf adds 0 rather than NaN.
    sum_exps, logit_totals = tl.zeros([VECTORS], WIDE), tl.zeros([VECTORS], WIDE)
    moments = tl.zeros([VECTORS], WIDE)
    vectors = tl.arange(0, VECTORS) * WIDTH
    tile = 0
    while tile * (VECTORS * WIDTH) < body:
        firsts = tile * (VECTORS * WIDTH) + vectors
        exists = firsts < body
        places = logits + body_start + (firsts[:, None] + tl.arange(0, WIDTH)[None, :])
        z, _ = _read(places, exists[:, None], cap, CAPPED)
        raised = tl.where(exists, tl.maximum(peaks, tl.max(z, 1)), peaks)
        shrink, shifted = _exp(peaks - raised), z - raised[:, None]
        exps = _exp(shifted)
        if ENTROPY:
            moments = (moments + sum_exps * _floored(peaks - raised)) * shrink
            moments += tl.where(exists, tl.sum(exps * _floored(shifted), 1), 0)
        sum_exps = sum_exps * shrink + tl.where(exists, tl.sum(exps, 1), 0)
        logit_totals += tl.sum(z, 1)
        peaks = raised
        tile += 1

    edge_columns = _edge_columns(before, body, THREADS)
    is_edge = edge_columns < columns
    edges, _edge_slopes = _read(logits + start + edge_columns, is_edge, cap, CAPPED)
    logit_total = tl.sum(logit_totals, 0) + tl.sum(edges, 0)
    edges = tl.where(is_edge, edges, float("-inf"))
    row_max = tl.maximum(tl.max(peaks, 0), tl.max(edges, 0))
    sum_exp = tl.sum(sum_exps * _exp(peaks - row_max), 0) + tl.sum(_exp(edges - row_max), 0)
    label = _label_column(labels, row, columns)
    target_logit, _label_slope = _read(logits + start + label, label >= 0, cap, CAPPED)

    results = statistics + row.to(tl.int64) * (5 if ENTROPY else 4)
    if ENTROPY:
        moment = tl.sum((moments + sum_exps * _floored(peaks - row_max)) * _exp(peaks - row_max), 0)
        tl.store(results + 4, moment + tl.sum(_exp(edges - row_max) * _floored(edges - row_max), 0))
    tl.store(results, row_max)
    tl.store(results + 1, sum_exp)
    tl.store(results + 2, target_logit)
    tl.store(results + 3, logit_total)


@triton.jit
def _overwrite(
    places: tl.tensor,
    mask: tl.tensor,
    is_label: tl.tensor,
    factors: tl.tensor,
    cap: tl.tensor,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    shift, scale, uniform, hit = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2), tl.load(factors + 3)
    z, slope = _read(places, mask, cap, CAPPED)
    shifted = tl.where(z > shift, 0, z - shift)
    tilted = scale + tl.load(factors + 4) * _floored(shifted) if ENTROPY else scale
    gradient = tilted * _exp(shifted) - tl.where(is_label, uniform + hit, uniform)
    tl.store(places, (gradient * slope).to(places.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["row_stride", "columns", "cap_bits", "tiles_per_row"])
def gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    cap_bits: tl.tensor,
    tiles_per_row: tl.tensor,
    WIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    ENTROPY: tl.constexpr,
    THREADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program overwrites one tile of a row's body. A row's first program also does its edges."""
    row, tile = tl.program_id(0) // tiles_per_row, tl.program_id(0) % tiles_per_row
    start, body_start, before, body = _locate(row, row_stride, columns)
    cap, label = from_float_bits(cap_bits, WIDE), _label_column(labels, row, columns)
    own_factors = factors + row.to(tl.int64) * (5 if ENTROPY else 4)
    in_body = tile * TILE + tl.arange(0, TILE)
    _overwrite(
        logits + body_start + in_body, in_body < body, in_body == label - before, own_factors, cap, CAPPED, ENTROPY
    )
    if tile == 0:
        edges = _edge_columns(before, body, THREADS)
        _overwrite(logits + start + edges, edges < columns, edges == label, own_factors, cap, CAPPED, ENTROPY)


@triton.jit(do_not_specialize=["row_stride", "columns"])
def unnormalized_gradient_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    statistics: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    LOWEST: tl.constexpr,
    THREADS: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program overwrites one row by exp(logit - shift), and at the end takes their sum from the label's entry.

    bf16 has the range of fp32, so the shift need not be the largest logit. It starts at the label's, and rises only
    for a tile that exceeds it by HEADROOM. What was written before that tile is then rescaled, which is rare.
    """
    HEADROOM: tl.constexpr = 20.0
    TILE: tl.constexpr = VECTORS * WIDTH
    row = tl.program_id(0)
    start, body_start, before, body = _locate(row, row_stride, columns)
    label = _label_column(labels, row, columns)
    target_logit = tl.load(logits + start + label, mask=label >= 0, other=0.0).to(tl.float32)
    edge_columns = _edge_columns(before, body, THREADS)
    edge_places, is_edge = logits + start + edge_columns, edge_columns < columns
    edges = tl.load(edge_places, mask=is_edge, other=float("-inf")).to(tl.float32)
    shift, edge_peak = tl.maximum(tl.where(label >= 0, target_logit, LOWEST), LOWEST), tl.max(edges, 0)
    shift = tl.where(edge_peak - shift > HEADROOM, edge_peak, shift)
    tl.debug_barrier()  # Every thread has read the label's logit before one overwrites it.

    firsts = (tl.arange(0, VECTORS) * WIDTH)[:, None]
    places = logits + body_start + (firsts + tl.arange(0, WIDTH)[None, :])
    sum_exps = tl.zeros([VECTORS], tl.float32)
    upcoming = tl.load(places, mask=firsts < body, other=float("-inf"))
    tile = 0
    while tile * TILE < body:
        z = upcoming.to(tl.float32)
        # The next tile is on its way while the threads agree on this one's peak.
        upcoming = tl.load(places + (tile + 1) * TILE, mask=firsts < body - (tile + 1) * TILE, other=float("-inf"))
        peak = tl.max(tl.max(z, 1), 0)
        if peak - shift > HEADROOM:
            shrink = _exp(shift - peak)
            sum_exps, shift = sum_exps * shrink, peak
            earlier = 0
            while earlier < tile:
                written = places + earlier * TILE
                tl.store(written, (tl.load(written).to(tl.float32) * shrink).to(logits.dtype.element_ty))
                earlier += 1
        exps = _exp(z - shift)
        sum_exps += tl.sum(exps, 1)
        tl.store(places + tile * TILE, exps.to(logits.dtype.element_ty), mask=firsts < body - tile * TILE)
        tile += 1

    edge_exps = _exp(edges - shift)
    tl.store(edge_places, edge_exps.to(logits.dtype.element_ty), mask=is_edge)
    sum_exp = tl.sum(sum_exps, 0) + tl.sum(edge_exps, 0)
    tl.debug_barrier()  # The label's entry is written a second time, by another thread.
    at_label = _exp(target_logit - shift) - sum_exp
    tl.store(logits + start + label, at_label.to(logits.dtype.element_ty), mask=label >= 0)

    results = statistics + row.to(tl.int64) * 4
    tl.store(results, shift)
    tl.store(results + 1, sum_exp)
    tl.store(results + 2, target_logit)
    tl.store(results + 3, 0.0)
