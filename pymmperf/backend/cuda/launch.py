"""What every launch of a Triton kernel needs."""

import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

WARPS = 8
THREADS = 32 * WARPS
VECTOR_BYTES = 16
"""The most that a thread moves with one instruction."""


def float_bits(value: float) -> int:
    """Triton rounds a float argument to fp32, so an fp64 travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


@triton.jit
def from_float_bits(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


IS_INTERPRETED = not isinstance(from_float_bits, triton.JITFunction)


def arithmetic_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def check_device(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or (IS_INTERPRETED and tensor.is_cpu)):
        raise ValueError(f"{name} must be on a CUDA device, got {tensor.device}")


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """On the current stream of the device of `first`. Left alone, Triton would use the current device."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *arguments, **constants, num_warps=WARPS)
