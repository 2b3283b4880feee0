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


@triton.jit
def empty_kernel(unused: tl.tensor) -> None:
    pass


IS_INTERPRETED = not isinstance(from_float_bits, triton.JITFunction)


def arithmetic_type(dtype: torch.dtype) -> tl.dtype:
    return tl.float64 if dtype == torch.float64 else tl.float32


def check_device(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or (IS_INTERPRETED and tensor.is_cpu)):
        raise ValueError(f"{name} must be on a CUDA device, got {tensor.device}")


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> Any:
    """Launch on the current stream of the device of `first`, and return the compiled kernel, if there is one."""
    with torch.cuda.device_of(first):  # Left alone, Triton would use the current device.
        return kernel[(programs,)](first, *arguments, **constants, num_warps=WARPS)


def current_stream(device: torch.device) -> int:
    """Its handle, which Triton gets ten times as fast as torch makes a Stream."""
    return triton.runtime.driver.active.get_current_stream(device.index) if device.type == "cuda" else 0


def relaunch(compiled: Any, programs: int, device: torch.device, stream: int, *arguments: Any) -> None:
    """Launch a compiled kernel without Triton's look at each argument, which takes longer than a small copy.

    The `arguments` include the constants, and tensors are given by address.
    """
    with torch.cuda.device(device.index):
        compiled[programs, 1, 1](*arguments, stream=stream)
