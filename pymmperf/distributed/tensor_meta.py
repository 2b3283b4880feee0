"""What ranks must agree on before they exchange a tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.distributed.groups import current_device
from pymmperf.ops.segments import pad_segments

FREE = -1


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """`FREE` where ranks may differ."""
    device_type: str

    @classmethod
    def of(cls, x: Tensor, *free_dims: int | None) -> "TensorMeta":
        """`free_dims` are not negative."""
        return cls(x.dtype, tuple(FREE if dim in free_dims else n for dim, n in enumerate(x.shape)), x.device.type)

    def empty(self) -> Tensor:
        return torch.empty([max(n, 0) for n in self.shape], dtype=self.dtype, device=current_device(self.device_type))

    def invalid(self, dim: int, rows: int, width: int = 0) -> Tensor:
        """Return what a rank that has raised sends instead of its data: NaN, or ones for integers and masks."""
        empty = self.empty()
        value = empty.new_full((), torch.nan if empty.is_floating_point() else 1)
        return value.expand([rows if at == dim else width if n == FREE else n for at, n in enumerate(self.shape)])

    def __str__(self) -> str:
        sizes = ", ".join("*" if n == FREE else str(n) for n in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')} [{sizes}] on {self.device_type}"


def row_bytes(x: Tensor, dim: int) -> int:
    return math.prod(x.shape[:dim] + x.shape[dim + 1 :]) * x.element_size()


def main_device(tensors: Sequence[Tensor]) -> torch.device:
    """Return the accelerator, if any of them lies on one."""
    return next((x for x in tensors if not x.is_cpu), tensors[0]).device


def without_rows(x: Tensor | None, meta: TensorMeta) -> Tensor:
    """Return the empty tensor of `meta`, for a rank that has nothing. What it passed instead stays in the graph."""
    empty = meta.empty()
    return x.flatten()[:0].to(empty).reshape(empty.shape) if x is not None and x.requires_grad else empty


def needing_gradient(x: Tensor, needed: bool) -> Tensor:
    """If one rank's tensor needs a gradient, all ranks must take part in the backward exchange."""
    return x.detach().requires_grad_() if needed and not x.requires_grad else x


def resized(x: Tensor, dim: int, length: int, fill: float = 0, side: str = "right") -> Tensor:
    """Pad or trim `x` on that side to `length` along `dim`."""
    if length == x.shape[dim]:
        return x
    if length < x.shape[dim]:
        return x.narrow(dim, 0 if side == "right" else x.shape[dim] - length, length).contiguous()
    return pad_segments(x, [x.shape[dim]], dim=dim, length=length, side=side, fill=fill).squeeze(dim % x.dim())


def dummy_like(x: Tensor, dim: int, rows: int) -> Tensor:
    """Made-up rows. A mask of zeros or a variance of zero would make NaN, which a gradient of zero does not cancel."""
    dummy = x.new_ones(*x.shape[:dim], rows, *x.shape[dim:][1:])
    if dummy.is_floating_point():
        dummy -= torch.arange(dummy.numel(), device=dummy.device).sin().square().view(dummy.shape) / 4
    return dummy
