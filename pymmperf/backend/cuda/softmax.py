"""Checking the arguments of the softmax kernels, and launching them."""

import torch
from torch import Tensor

from pymmperf.backend.cuda.launch import THREADS, VECTOR_BYTES, arithmetic_type, check_device, float_bits, launch
from pymmperf.backend.cuda.softmax_kernels import gradient_kernel, statistics_kernel, unnormalized_gradient_kernel
from pymmperf.backend.kernels import FLOATS, accumulation_dtype

# Columns are counted in 32 bits, up to a tile past the row's end.
_MAX_COLUMNS = 1 << 30
# Two vectors for each thread need 32 registers, few enough for a multiprocessor to run all the threads it can.
_VECTORS_PER_TILE = 2 * THREADS


def statistics(logits: Tensor, labels: Tensor, softcap: float, with_entropy: bool = False) -> Tensor:
    _check_rows(logits, labels, softcap)
    rows, columns = logits.shape
    result = logits.new_empty(rows, 4 + with_entropy, dtype=accumulation_dtype(logits.dtype))
    if rows:
        launch(
            statistics_kernel,
            rows,
            *(logits, labels, result, logits.stride(0), columns, float_bits(softcap)),
            WIDE=arithmetic_type(logits.dtype),
            LOWEST=torch.finfo(result.dtype).min,
            CAPPED=softcap != 0,
            ENTROPY=with_entropy,
            THREADS=THREADS,
            VECTORS=_VECTORS_PER_TILE,
            WIDTH=VECTOR_BYTES // logits.element_size(),
        )
    return result


def gradient_(logits: Tensor, labels: Tensor, factors: Tensor, softcap: float) -> None:
    _check_rows(logits, labels, softcap)
    rows, columns = logits.shape
    with_entropy = factors.shape == (rows, 5)
    _check_beside(logits, "factors", factors, accumulation_dtype(logits.dtype), [rows, 4 + with_entropy])
    tile = _VECTORS_PER_TILE * VECTOR_BYTES // logits.element_size()
    tiles_per_row = -(-columns // tile)
    if rows:
        launch(
            gradient_kernel,
            rows * tiles_per_row,
            *(logits, labels, factors, logits.stride(0), columns, float_bits(softcap), tiles_per_row),
            WIDE=arithmetic_type(logits.dtype),
            CAPPED=softcap != 0,
            ENTROPY=with_entropy,
            THREADS=THREADS,
            TILE=tile,
        )


def unnormalized_gradient_(logits: Tensor, labels: Tensor) -> Tensor:
    _check_rows(logits, labels, 0.0)
    if logits.dtype != torch.bfloat16:
        raise TypeError(f"logits must be bf16, got {logits.dtype}")
    rows, columns = logits.shape
    result = logits.new_empty(rows, 4, dtype=torch.float32)
    if rows:
        launch(
            unnormalized_gradient_kernel,
            rows,
            *(logits, labels, result, logits.stride(0), columns),
            LOWEST=torch.finfo(torch.float32).min,
            THREADS=THREADS,
            VECTORS=_VECTORS_PER_TILE,
            WIDTH=VECTOR_BYTES // logits.element_size(),
        )
    return result


def _check_rows(logits: Tensor, labels: Tensor, softcap: float) -> None:
    check_device("logits", logits)
    if logits.dtype not in FLOATS:
        raise TypeError(f"logits must be fp32, bf16, fp16 or fp64, got {logits.dtype}")
    if logits.dim() != 2 or not 0 < logits.shape[1] <= _MAX_COLUMNS:
        raise ValueError(f"logits must be [rows, 0 < columns <= 2**30], got {list(logits.shape)}")
    rows, columns = logits.shape
    if (columns > 1 and logits.stride(1) != 1) or (rows > 1 and logits.stride(0) < columns):
        raise ValueError(
            f"each row of logits must be contiguous and apart from the others, got strides {list(logits.stride())}"
        )
    _check_beside(logits, "labels", labels, torch.int64, [rows])
    if not softcap >= 0:
        raise ValueError(f"softcap must not be negative, got {softcap}")


def _check_beside(logits: Tensor, name: str, tensor: Tensor, dtype: torch.dtype, shape: list[int]) -> None:
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if list(tensor.shape) != shape or not tensor.is_contiguous():
        raise ValueError(f"{name} must be a contiguous {shape}, got {list(tensor.shape)}")
    if tensor.device != logits.device:
        raise ValueError(f"{name} is on {tensor.device}, but logits is on {logits.device}")
