"""How a modality's fields divide into items, for an encoder's arguments and a batch's media alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pymmperf.balance.rows import Rows, read_sizes
from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import IntArray


class ItemRows(NamedTuple):
    """How one field divides into items."""

    counts: IntArray
    """The rows of each item."""
    dim: int
    """Where they are joined. It is not negative."""
    meta: TensorMeta | None
    """None for a list."""


def check_fields(name: str, fields: Any, noun: str = "field") -> None:
    """Check a description that maps fields to their `Rows`."""
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError(f"{name} must map at least one {noun} to its Rows, got {fields!r}")
    for key, rows in fields.items():
        if not isinstance(rows, Rows):
            raise TypeError(f"{name}[{key!r}] must be Rows, got {rows!r}")


def read_item_sizes(name: str, data: Any, rows: Rows, sizes_name: str, sizes: Any) -> IntArray:
    """Return [items] or [items, k]. If `sizes` is None, all items have the size 1, and `data` shows their number."""
    if isinstance(data, Tensor):
        rows.checked_meta(name, data, None)
    if sizes is not None:
        return read_sizes(sizes_name, sizes)
    return rows.unit_sizes(name, data.shape[rows.dim] if isinstance(data, Tensor) else len(data))


def divide_field(name: str, value: Any, rows: Rows, sizes: IntArray) -> ItemRows:
    """Count each item's rows in a tensor or list, and check that it has just those."""
    counts = rows.counts(name, sizes)
    if isinstance(value, Tensor):
        meta = rows.checked_meta(name, value, int(counts.sum()))
        return ItemRows(counts, rows.dims(value.dim())[0], meta)
    if len(value) != counts.sum():
        raise ValueError(f"{name} has {len(value)} entries, but its items have {counts.sum()}")
    return ItemRows(counts, 0, None)
