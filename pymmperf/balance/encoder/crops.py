"""Items that are padded on several dims, such as images [items, channels, height, width]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pymmperf.distributed.tensor_meta import FREE, TensorMeta
from pymmperf.ops.checks import IntArray, first_true


def checked_meta(name: str, x: Tensor, dims: Sequence[int], sizes: IntArray) -> TensorMeta:
    """Check that items of `sizes` fit into `x`, and return its meta, in which `dims` are free."""
    if x.dim() <= max(dims):
        raise ValueError(f"{name} has shape {list(x.shape)}, which lacks the sized_dims {list(dims)}")
    if len(sizes) and sizes.shape[1:] != (len(dims),):
        raise ValueError(f"the sizes of {name} must be [items, {len(dims)}], got shape {list(sizes.shape)}")
    if len(sizes) and (bad := first_true((sizes - [x.shape[dim] for dim in dims]).max(axis=1) > 0)) is not None:
        raise ValueError(f"item {bad} has the size {sizes[bad].tolist()}, but {name} has shape {list(x.shape)}")
    return TensorMeta.of(x, 0, *dims)


def shape_of(meta: TensorMeta, dims: Sequence[int], size: Sequence[int]) -> list[int]:
    """Return the shape of one item."""
    sides = dict(zip(dims, size, strict=True))
    return [sides.get(dim, n) for dim, n in enumerate(meta.shape)][1:]


def lengths(meta: TensorMeta, sizes: IntArray) -> IntArray:
    """Return the number of values in each item."""
    return sizes.prod(axis=tuple(range(1, sizes.ndim))) * math.prod(n for n in meta.shape if n != FREE)


def flattened(x: Tensor, meta: TensorMeta, dims: Sequence[int], sizes: IntArray) -> Tensor:
    """Join the items' own values in one dim."""
    corners = (tuple(map(slice, shape_of(meta, dims, size))) for size in sizes.tolist())
    return torch.cat([x[:0].flatten(), *(item[corner].flatten() for item, corner in zip(x, corners, strict=True))])


def padded(flat: Tensor, meta: TensorMeta, dims: Sequence[int], sizes: IntArray, fill: float) -> Tensor:
    """Undo `flattened`, with as little padding as the items allow."""
    x = flat.new_full([len(sizes), *shape_of(meta, dims, sizes.max(axis=0).tolist())], fill)
    for index, values in enumerate(flat.split(lengths(meta, sizes).tolist())):
        shape = shape_of(meta, dims, sizes[index].tolist())
        x[index][tuple(map(slice, shape))] = values.view(shape)
    return x


def as_patches(x: Tensor, sizes: IntArray, side: int) -> Tensor:
    """From [items, channels, height, width] to the items' own [patches, channels, side, side], row by row."""
    patches = [x[:0].reshape(0, x.shape[1], side, side)]
    for item, (rows, columns) in zip(x, (sizes // side).tolist(), strict=True):
        cells = item[:, : rows * side, : columns * side].reshape(-1, rows, side, columns, side)
        patches.append(cells.permute(1, 3, 0, 2, 4).flatten(0, 1))
    return torch.cat(patches)
