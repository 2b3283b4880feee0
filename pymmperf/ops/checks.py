"""Argument checks that both back ends share."""

import math
import numbers
import operator
import sys
from collections.abc import Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.autograd import forward_ad

from pymmperf._utils import versions

IntArray: TypeAlias = npt.NDArray[np.int64]
Integers: TypeAlias = Sequence[int] | npt.NDArray[np.integer] | Tensor

INT64_MAX = 2**63 - 1
MAX_RANKS, MAX_ITEMS = 1 << 20, 1 << 26  # As in csrc/core/checks.h.
MAX_TOKENS = 1 << 32
MAX_ELEMENTS = 1 << 40

HOST_WORK_TAGS = versions.host_work_tags()


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_quantized or value.is_nested:
        kind = "a nested tensor" if value.is_nested else f"{value.layout} {value.dtype}"
        raise TypeError(f"{name} must be a dense, unquantised tensor, got {kind}")


def is_traced(x: Tensor) -> bool:
    """Whether `x` may have no data, so that work on it has to go through an operator."""
    return torch.compiler.is_compiling() or type(x) not in (Tensor, torch.nn.Parameter)


def has_tangent(x: Tensor) -> bool:
    """Whether forward-mode differentiation is following `x`. A kernel would drop the tangent silently."""
    return forward_ad.unpack_dual(x).tangent is not None


def holds(condition: Any) -> bool:
    """A condition on sizes. If a size of a compiled graph depends on data, the check is left to run time."""
    is_symbolic = torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)
    return (is_symbolic and versions.check_at_run_time(condition)) or bool(condition)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all([holds(a == b) for a, b in zip(first, second, strict=True)])


def as_int(name: str, value: Any, minimum: int = -INT64_MAX - 1) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if value > INT64_MAX:
        raise ValueError(f"{name} must fit int64, got {value}")
    return value


def check_real(name: str, value: object) -> None:
    if not isinstance(value, (int, float, numbers.Real)):  # The abstract class alone is slow to test.
        raise TypeError(f"{name} must be a real number, got {value!r}")


def as_float(name: str, value: Any) -> float:
    check_real(name, value)
    if not -math.inf < value < math.inf or (type(value) is int and abs(value) > sys.float_info.max):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def wrap_dim(dim: Any, dims: int) -> int:
    if type(dim) is not int:
        dim = as_int("dim", dim)
    if not -dims <= dim < dims:
        raise IndexError(f"dim {dim} is out of range for {dims} dimensions")
    return dim % dims


def _length(values: Any) -> int:
    if isinstance(values, range):  # Its len() can overflow.
        return max(0, -((values.start - values.stop) // values.step))
    return math.prod(values.shape) if hasattr(values, "shape") else len(values) if isinstance(values, Sized) else 1


def check_item_count(name: str, values: Any) -> None:
    """Refuse too many items, or too wide a table, before a range or an expanded tensor is written out."""
    count = entries = _length(values)
    if isinstance(values, (list, tuple)) and values:
        entries *= _length(values[0])
    elif count > MAX_ITEMS and hasattr(values, "shape"):
        count = values.shape[0]
    for found, limit in ((count, MAX_ITEMS), (entries, 8 * MAX_ITEMS)):
        if found > limit:
            raise ValueError(f"{name} has {found} entries, more than the limit of {limit}")


def check_token_count(name: str, *shape: int) -> None:
    """An empty row counts as one token, since it still has an entry in the tables of documents."""
    if (tokens := math.prod(shape[:-1]) * max(shape[-1], 1)) > MAX_TOKENS:
        raise ValueError(f"{name} has {tokens} tokens, more than the limit of {MAX_TOKENS}")


def check_element_count(elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise ValueError(f"the result would have {elements} elements, more than the limit of {MAX_ELEMENTS}")


def as_int_array(name: str, values: Any, dims: int = 1) -> IntArray:
    """`values` as a contiguous int64 array on the host. It may share their memory: do not write to it."""
    check_item_count(name, values)
    if isinstance(values, Tensor):
        if values.is_floating_point() and values.numel() > 0:
            raise TypeError(f"{name} must hold integers, got {values.dtype}")
        array = (values if values.numel() > 0 else values.long()).numpy(force=True)
    else:
        if isinstance(values, (list, tuple)) and values and isinstance(values[0], Tensor):
            values = [value.tolist() if isinstance(value, Tensor) else value for value in values]  # From any device.
        try:
            array = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(f"{name} must be a sequence of integers: {error}") from None
    if array.ndim == 0:
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    if array.ndim != dims:
        raise ValueError(f"{name} must be {dims}-dimensional, got shape {list(array.shape)}")
    if array.dtype.kind != "i" and (array.dtype.kind != "u" or array.dtype.itemsize == 8):
        # NumPy turns large integers into floats or objects, so look at the values as they were given.
        given = np.asarray(values, dtype=object) if isinstance(values, (list, tuple)) else array.astype(object)
        exact = [as_int(f"{name}[{index}]", value) for index, value in enumerate(given.flat)]
        array = np.array(exact, dtype=np.int64).reshape(array.shape)
    return np.ascontiguousarray(array, dtype=np.int64)


def first_true(mask: npt.NDArray[np.bool_]) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def checked_total(name: str, values: IntArray) -> int:
    """The sum of values that must not be negative."""
    if (index := first_true(values < 0)) is not None:
        raise ValueError(f"{name}[{index}] must not be negative, got {values[index]}")
    cannot_overflow = int(values.max(initial=0)) * len(values) <= INT64_MAX
    total = int(values.sum()) if cannot_overflow else sum(values.tolist())
    if total > INT64_MAX:
        raise ValueError(f"the sum of {name} overflows int64")
    return total


def as_world_size(name: str, value: int) -> int:
    value = as_int(name, value, minimum=1)
    if value > MAX_RANKS:
        raise ValueError(f"{name} must be at most {MAX_RANKS}, got {value}")
    return value


def check_ranks(name: str, ranks: IntArray, world_size: int) -> None:
    if (index := first_true((ranks < 0) | (ranks >= world_size))) is not None:
        raise ValueError(f"{name}[{index}] = {ranks[index]} is outside a world of {world_size} ranks")
