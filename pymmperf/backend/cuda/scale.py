"""Scaling rows by factors that lie on the GPU.

torch multiplies 16-bit values by an fp32 tensor at a fifth of the memory's speed. And the factor of a finished gradient
is often 1, which the host could only learn by waiting.
"""

import triton
import triton.language as tl
from torch import Tensor

from pymmperf.backend.cuda.launch import THREADS, VECTOR_BYTES, check_device, launch
from pymmperf.backend.kernels import FLOATS, accumulation_dtype

# Enough to fill the largest GPU, and few enough that a factor of 1 costs next to nothing.
_MAX_PROGRAMS = 4096


@triton.jit(do_not_specialize=["tiles", "tiles_per_row"])
def scale_kernel(
    values: tl.tensor,
    factors: tl.tensor,
    width: tl.tensor,
    tiles: tl.tensor,
    tiles_per_row: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The programs take the tiles in turn."""
    tile = tl.program_id(0)
    while tile < tiles:
        row = tile // tiles_per_row
        factor = tl.load(factors + row)
        if factor != 1:
            start = (tile % tiles_per_row).to(tl.int64) * TILE
            lanes = tl.arange(0, TILE)
            places, mask = values + (row.to(tl.int64) * width + start) + lanes, lanes < width - start
            scaled = tl.load(places, mask=mask).to(factor.dtype) * factor
            tl.store(places, scaled.to(values.dtype.element_ty), mask=mask)
        tile += tl.num_programs(0)


def scale_rows_(x: Tensor, factors: Tensor) -> None:
    check_device("x", x)
    if x.dtype not in FLOATS or x.dim() != 2 or not x.is_contiguous():
        raise ValueError(f"x must be a contiguous float matrix, got {x.dtype} with strides {list(x.stride())}")
    rows, width = x.shape
    if factors.shape != (rows,) or factors.device != x.device:
        raise ValueError(f"factors must be [{rows}] on {x.device}, got {list(factors.shape)} on {factors.device}")
    tile = 4 * THREADS * VECTOR_BYTES // x.element_size()
    tiles_per_row = -(-width // tile)
    if tiles := rows * tiles_per_row:
        factors = factors.to(accumulation_dtype(x.dtype)).contiguous()
        launch(scale_kernel, min(tiles, _MAX_PROGRAMS), x, factors, width, tiles, tiles_per_row, TILE=tile)
