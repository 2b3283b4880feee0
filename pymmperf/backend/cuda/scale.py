"""Scaling a finished gradient by a factor that lies on the GPU.

torch multiplies 16-bit values by an fp32 tensor at a fifth of the memory's speed. And the factor is usually 1, which
the host could only learn by waiting.
"""

import triton
import triton.language as tl
from torch import Tensor

from pymmperf.backend.cuda.launch import THREADS, VECTOR_BYTES, check_device, launch
from pymmperf.backend.kernels import FLOATS, accumulation_dtype

# Enough to fill the largest GPU, and few enough that a factor of 1 costs next to nothing.
_MAX_PROGRAMS = 4096


@triton.jit
def _multiply(places: tl.tensor, mask: tl.tensor, by: tl.tensor) -> None:
    tl.store(places, (tl.load(places, mask=mask).to(by.dtype) * by).to(places.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["count"])
def scale_kernel(
    values: tl.tensor, factor: tl.tensor, count: tl.tensor, THREADS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """The programs take whole tiles in turn, which need no mask, and the first takes the rest too."""
    by = tl.load(factor)
    if by != 1:
        tile, tiles = tl.program_id(0).to(tl.int64), count.to(tl.int64) // TILE
        while tile < tiles:
            _multiply(values + tile * TILE + tl.arange(0, TILE), None, by)
            tile += tl.num_programs(0)
        start = tiles * TILE
        while (start < count) & (tl.program_id(0) == 0):
            rest = start + tl.arange(0, THREADS)
            _multiply(values + rest, rest < count, by)
            start += THREADS


def scale_(x: Tensor, factor: Tensor) -> None:
    check_device("x", x)
    if x.dtype not in FLOATS or not x.is_contiguous():
        raise ValueError(f"x must be a contiguous float tensor, got {x.dtype} with strides {list(x.stride())}")
    if factor.numel() != 1 or factor.device != x.device:
        raise ValueError(f"factor must be one value on {x.device}, got {list(factor.shape)} on {factor.device}")
    tile = 4 * THREADS * VECTOR_BYTES // x.element_size()
    if count := x.numel():
        programs = min(-(-count // tile), _MAX_PROGRAMS)
        launch(scale_kernel, programs, x, factor.to(accumulation_dtype(x.dtype)), count, THREADS=THREADS, TILE=tile)
