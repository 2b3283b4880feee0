"""`Rows`: how a tensor divides into items, such as images or clips."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import (
    IntArray,
    as_int,
    as_int_array,
    check_item_count,
    check_real,
    check_tensor,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.segments import as_fill


@dataclass(frozen=True)
class Rows:
    """A tensor that joins its items along `dim`.

    Example:
        >>> merged = pymmperf.Rows(lambda grid: grid.prod(1) // 4)  # One row for every four patches.
        >>> merged.count(torch.tensor([[1, 4, 6], [2, 2, 2]])).tolist()
        [6, 2]
    """

    count: int | Callable[[Tensor], Any] | None = None
    """An item's rows: a number, or a function from all items' sizes (an int64 CPU tensor) to a number for each.
    The default is the item's length, which is the product of its sizes."""
    _: KW_ONLY
    dim: int = 0
    pad_dim: int | None = None
    """A dim that is padded on the right with `fill`, to a width that may differ between ranks."""
    fill: float = 0
    width: Callable[[int], int] | None = None
    """For a padded output: its width, given that of the first padded input. By default the two are equal."""

    def __post_init__(self) -> None:
        if self.count is not None and not callable(self.count):
            as_int("count", self.count, minimum=0)
        as_int("dim", self.dim)
        check_real("fill", self.fill)
        if self.pad_dim is not None:
            as_int("pad_dim", self.pad_dim)
        elif self.width is not None:
            raise ValueError("width needs a pad_dim")

    def counts(self, name: str, sizes: IntArray) -> IntArray:
        """The rows of each item of `sizes`, which is [items] or [items, k]."""
        if self.count is None or len(sizes) == 0:
            return lengths_of(sizes)
        if not callable(self.count):
            return np.full(len(sizes), self.count, dtype=np.int64)
        label = f"the row counts of {name}"
        counts = as_int_array(label, self.count(torch.tensor(sizes, device="cpu")))
        if len(counts) != len(sizes):
            raise ValueError(f"{label} must be one for each of {len(sizes)} items, got {len(counts)}")
        checked_total(label, counts)
        return counts

    def unit_sizes(self, name: str, rows: int) -> IntArray:
        """The sizes of items that are all alike, and have `rows` rows together."""
        one = np.ones(1, dtype=np.int64)
        check_item_count(name, items := range(rows // max(1, self.counts(name, one)[0])))
        return one.repeat(len(items))

    def dims(self, ndim: int) -> tuple[int, int | None]:
        """`dim` and `pad_dim`, not negative."""
        dim, pad_dim = wrap_dim(self.dim, ndim), None if self.pad_dim is None else wrap_dim(self.pad_dim, ndim)
        if dim == pad_dim:
            raise ValueError(f"dim and pad_dim must differ, got {dim} for both")
        return dim, pad_dim

    def checked_meta(self, name: str, x: Any, rows: int | None) -> TensorMeta:
        """Check that `x` is a tensor, with `rows` rows if they are given."""
        check_tensor(name, x)
        if type(x) not in (Tensor, torch.nn.Parameter) and hasattr(x, "device_mesh"):
            raise TypeError(f"{name} must be a plain tensor, got a {type(x).__name__}")
        try:
            dim, pad_dim = self.dims(x.dim())
        except IndexError as error:
            raise IndexError(f"{name} has shape {list(x.shape)}: {error}") from None
        if rows is not None and x.shape[dim] != rows:
            raise ValueError(f"{name} has shape {list(x.shape)}, but its items have {rows} rows along dim {self.dim}")
        as_fill(self.fill, x.dtype)
        return TensorMeta.of(x, dim, pad_dim)

    form = checked_meta  # The released name.


def lengths_of(sizes: IntArray) -> IntArray:
    return sizes if sizes.ndim == 1 else sizes.prod(axis=1)


def without_listed_tensors(values: Any, name: str = "sizes") -> Any:
    """NumPy cannot read a list of tensors that lie on an accelerator, even for its shape."""
    check_item_count(name, values)
    if not isinstance(values, (list, tuple)):
        return values
    return [value.tolist() if isinstance(value, Tensor) else value for value in values]


def read_sizes(name: str, given: Any) -> IntArray:
    """[items] or [items, k], checked. None and anything empty stand for no items."""
    given = without_listed_tensors(given, name)
    if given is None or (given.numel() == 0 if isinstance(given, Tensor) else np.size(given) == 0):
        return np.zeros(0, dtype=np.int64)
    sizes = as_int_array(name, given, dims=2 if np.ndim(given) > 1 else 1)
    table = sizes.reshape(len(sizes), -1)
    if len(bad := np.flatnonzero((table < 0).any(axis=1) | (table.prod(axis=1, dtype=np.float64) > 2**40))):
        raise ValueError(f"{name}[{bad[0]}] = {sizes[bad[0]].tolist()} is negative, or too large to be a size")
    return sizes
