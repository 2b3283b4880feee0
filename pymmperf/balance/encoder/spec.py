"""`EncoderSpec`: the description of an encoder's ragged inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from pymmperf.balance.costs import Cost, CostModel
from pymmperf.balance.modality import check_fields
from pymmperf.balance.rows import Rows, read_sizes
from pymmperf.ops.checks import as_int

Key: TypeAlias = str | int


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """How an encoder's call divides into items that it encodes independently. Arguments go by name or position.

    Raises:
        TypeError, ValueError: if the description contradicts itself.

    Example:
        Patches [rows, width] of images with grids (t, h, w), and one feature for every four patches:

        >>> merged = pymmperf.Rows(lambda grid: grid.prod(1) // 4)
        >>> spec = pymmperf.EncoderSpec(inputs={"pixels": pymmperf.Rows()}, sizes="grid_thw", outputs=merged)
        >>> spec.argument_keys
        ['pixels', 'grid_thw']
    """

    inputs: Mapping[Key, Rows]
    """The tensors that travel with the items. Every item has rows in the first; the others may be None on all ranks.
    Arguments that the spec does not mention must mean the same on every rank."""
    outputs: Rows | Mapping[Key, Rows] = field(default_factory=Rows)
    """For every tensor of the output, or by field: a name, an index, or a path such as "hidden_states.-2". A field may
    hold a list of tensors. Tensors in other fields would belong to other ranks' items, so they become None."""
    sizes: Key | Callable[[dict[Key, Any]], Any] | None = None
    """The argument that has a length [items] or a grid [items, k] for each item, or a function from the call's
    arguments to those. With None, all items have the size 1, and the first input tells how many there are."""
    cost: Cost = field(default_factory=CostModel)
    derived: Mapping[Key, Callable[[Tensor], Any] | None] = field(default_factory=dict)
    """Arguments that follow from the sizes: a function to make each anew, or None to leave it to the encoder."""
    multiple_of: int | Sequence[int] = 1
    """What the encoder requires of sizes, for all columns or for each."""
    blank: int | Sequence[int] | None = None
    """The size of the dummy item that a rank with nothing to do encodes. The default is `multiple_of`."""
    split_slices: bool = False
    """The first column of a grid counts slices, such as a video's, that may be encoded on different ranks."""
    sized_dims: Sequence[int] = ()
    """For a first input `Rows(1)` such as [items, channels, height, width]: the dims that the columns of the sizes
    measure. Past its size an item is padding, which the encoder must ignore, and which does not travel."""

    def __post_init__(self) -> None:
        check_fields("inputs", self.inputs, "argument")
        if not isinstance(self.outputs, (Rows, Mapping)) or not self.outputs:
            raise TypeError(f"outputs must be Rows, or map at least one field to its Rows, got {self.outputs!r}")
        check_fields("outputs", self.output_fields)
        keys = self.argument_keys
        for key in keys:
            if not isinstance(key, (str, int)) or (isinstance(key, int) and key < 0):
                raise TypeError(f"an argument is given by its name or its position, got {key!r}")
            if keys.count(key) > 1:
                raise ValueError(f"the argument {key!r} may be only one of an input, the sizes, or derived")
        if not callable(self.cost):
            raise TypeError(f"cost must be a CostModel or a function of the sizes, got {self.cost!r}")
        for key, make in self.derived.items():
            if make is not None and not callable(make):
                raise TypeError(f"derived[{key!r}] must be a function of the sizes or None, got {make!r}")
        for name, size in (("multiple_of", self.multiple_of), ("blank", self.blank)):
            if size is not None and read_sizes(name, [size]).min() < 1:
                raise ValueError(f"{name} must be positive, got {size}")
        if self.split_slices and self.sizes is None:
            raise ValueError("split_slices needs sizes")
        if dims := [as_int("sized_dims", dim, minimum=1) for dim in self.sized_dims]:
            first = next(iter(self.inputs.values()))
            if len(set(dims)) < len(dims) or (first.count, first.dim, first.pad_dim) != (1, 0, None):
                raise ValueError(f"sized_dims must be distinct dims of a first input Rows(1), got {dims} and {first}")
            if self.sizes is None or self.split_slices or np.asarray(self.blank).shape != (len(dims),):
                raise ValueError("sized_dims needs sizes, a blank with a size for each dim, and no split_slices")
        if self.padded_input is None and any(rows.pad_dim is not None for rows in self.output_fields.values()):
            raise ValueError("an output with a pad_dim needs an input with one")

    @property
    def output_fields(self) -> Mapping[Key, Rows]:
        return {"": self.outputs} if isinstance(self.outputs, Rows) else self.outputs

    @property
    def sizes_key(self) -> Key | None:
        return None if callable(self.sizes) else self.sizes

    @property
    def argument_keys(self) -> list[Key]:
        return [*self.inputs, *self.derived, *([] if self.sizes_key is None else [self.sizes_key])]

    @property
    def padded_input(self) -> int | None:
        """The index of the first input with a `pad_dim`."""
        return next((index for index, rows in enumerate(self.inputs.values()) if rows.pad_dim is not None), None)
