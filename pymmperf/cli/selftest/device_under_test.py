"""What the checks are given, and how they compare results."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.backend.kernels import Kernels

Check = tuple[str, Callable[[], None]]

_FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


class MismatchError(Exception):
    pass


class NotApplicableError(Exception):
    pass


class DeviceUnderTest(NamedTuple):
    """The kernels under test. Their inputs and the fallback's results are made on the CPU."""

    device: torch.device
    kernels: Kernels
    is_simulated: bool = False

    def floats(self) -> dict[torch.dtype, str]:
        return {dtype: name for dtype, name in _FLOAT_NAMES.items() if self.kernels.has_float64 or name != "fp64"}

    def put(self, x: Tensor) -> Tensor:
        return x.to(self.device, copy=True)


def expect_same_bits(what: str, actual: Tensor, expected: Tensor) -> None:
    actual = _on_host(what, actual, expected.shape, expected.dtype)
    if expected.numel():
        ours, theirs = [x.contiguous().view(-1, 1).view(torch.uint8) for x in (actual, expected)]
        _expect_none(what, (ours != theirs).any(1).view(expected.shape), actual, expected)


def expect_within(what: str, actual: Tensor, dtype: torch.dtype, expected: Tensor, allowance: Tensor) -> None:
    """`expected` is in fp64. Its infinities must be met exactly."""
    actual = _on_host(what, actual, expected.shape, dtype).double()
    is_near = ((actual - expected).abs() <= allowance) & expected.isfinite()
    _expect_none(what, ~(is_near | (actual == expected)), actual, expected)


def expect_near_in_norm(what: str, actual: Tensor, dtype: torch.dtype, expected: Tensor, tolerance: float) -> None:
    error, size = (_on_host(what, actual, expected.shape, dtype).double() - expected).norm(), expected.norm()
    if not error <= tolerance * size:
        raise MismatchError(f"{what} has a relative error of {error / size:.2g}, and {tolerance:.2g} is allowed")


def _on_host(what: str, actual: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if (actual.shape, actual.dtype) != (shape, dtype):
        raise MismatchError(f"{what} is {actual.dtype} {list(actual.shape)}, not {dtype} {list(shape)}")
    return actual.detach().cpu()


def _expect_none(what: str, is_wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
    if is_wrong.any():
        first = tuple(is_wrong.nonzero()[0].tolist())
        raise MismatchError(
            f"{what}: {int(is_wrong.sum())} of {is_wrong.numel()} values differ from the fallback's; "
            f"at {list(first)} it is {actual[first].item()}, not {expected[first].item()}"
        )
