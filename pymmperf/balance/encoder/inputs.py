"""Checking one rank's inputs, and reading every rank's items from the gathered metadata."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.costs import costs_of
from pymmperf.balance.encoder import crops
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.modality import read_item_sizes
from pymmperf.balance.plans import Items
from pymmperf.balance.rows import read_sizes
from pymmperf.distributed.metadata import Metadata
from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import IntArray, check_tensor, first_true


class InputMetas(NamedTuple):
    tensors: tuple[TensorMeta | None, ...]
    size_shape: tuple[int, ...]
    """Of one item's size: () for a length, (k,) for a grid."""
    sizes: TensorMeta | None
    """Of the argument with the sizes, if that is a tensor."""


class CallInfo(NamedTuple):
    """What a rank says of its call beside the sizes, and also what the ranks then agree on."""

    inputs: InputMetas
    requires_grad: tuple[bool, ...]
    settings: dict[str, Any]
    mode: Hashable
    """Whatever else may change the kinds of tensor in the output."""
    is_idle: bool
    """There are no items, and no parameter is owed a gradient."""


def item_table(spec: EncoderSpec, sizes: IntArray, labels: Sequence[str]) -> IntArray:
    """Check the sizes, and return each item's size, cost, rows in each input and rows in each output field.

    With `split_slices`, the cost and the rows are those of one slice. `labels` name the inputs and then the sizes.
    """
    units, slices = sizes, np.ones(len(sizes), dtype=np.int64)
    if len(sizes):
        if np.ndim(spec.multiple_of) and sizes.shape[1:] != np.shape(spec.multiple_of):
            raise ValueError(
                f"{labels[-1]} must be [items, {np.size(spec.multiple_of)}], got shape {list(sizes.shape)}"
            )
        if spec.split_slices and sizes.ndim == 1:
            raise ValueError(
                f"{labels[-1]} must be a grid whose first column counts slices, got shape {list(sizes.shape)}"
            )
        multiple = 1 if spec.sizes is None else spec.multiple_of
        if (bad := first_true((sizes % multiple).reshape(len(sizes), -1).sum(axis=1) > 0)) is not None:
            raise ValueError(f"{labels[-1]}[{bad}] = {sizes[bad].tolist()} must be a multiple of {multiple}")
        if spec.split_slices:
            units, slices = np.column_stack([slices, sizes[:, 1:]]), sizes[:, 0]
    costs = costs_of(spec.cost, units).view(np.int64)
    inputs = [rows.counts(label, units) for label, rows in zip(labels, spec.inputs.values(), strict=False)]
    if (empty := first_true(inputs[0] * slices == 0)) is not None:
        raise ValueError(f"item {empty}, of size {sizes[empty].tolist()}, has no rows in {labels[0]}")
    outputs = [rows.counts(f"the output {key}".strip(), units) for key, rows in spec.output_fields.items()]
    return np.column_stack([sizes, costs, *inputs, *outputs])


def describe_inputs(spec: EncoderSpec, arguments: Arguments) -> tuple[InputMetas, IntArray]:
    """Return this rank's metas, and its integers: the inputs' widths along `pad_dim`, then the `item_table`."""
    labels, sizes = labels_of(spec, arguments), read_own_sizes(spec, arguments)
    table = item_table(spec, sizes, labels)
    slices = table[:, 0] if spec.split_slices else 1
    columns = table[:, -len(spec.inputs) - len(spec.output_fields) :].T
    metas, widths = [], []
    for index, (key, rows) in enumerate(spec.inputs.items()):
        x = arguments.get(key)
        is_flat = rows.dim in (0, -1) and rows.pad_dim is None and not (index == 0 and spec.sized_dims)
        if len(sizes) == 0 and getattr(x, "shape", None) == (0,) and not is_flat:
            x = None  # torch.tensor([]) lacks the described dims, and means the same.
        is_absent = x is None and (index > 0 or len(sizes) == 0)
        count = int((columns[index] * slices).sum())
        metas.append(None if is_absent else input_meta(spec, index, labels[index], x, count, sizes))
        widths.append(0 if is_absent or rows.pad_dim is None else x.shape[rows.pad_dim])

    given = None if spec.sizes_key is None else arguments.get(spec.sizes_key)
    sizes_meta = TensorMeta(given.dtype, (), given.device.type) if isinstance(given, Tensor) else None
    size_shape = sizes.shape[1:] if len(sizes) else tuple(getattr(given, "shape", ())[1:])
    return InputMetas(tuple(metas), size_shape, sizes_meta), np.append(widths, table)


def input_meta(spec: EncoderSpec, index: int, name: str, x: Any, rows: int | None, sizes: IntArray) -> TensorMeta:
    meta = list(spec.inputs.values())[index].checked_meta(name, x, rows)
    return crops.checked_meta(name, x, spec.sized_dims, sizes) if index == 0 and spec.sized_dims else meta


def labels_of(spec: EncoderSpec, arguments: Arguments) -> list[str]:
    """Return what errors call each input, and then the sizes."""
    return [*map(arguments.label, spec.inputs), "sizes" if spec.sizes_key is None else arguments.label(spec.sizes_key)]


def read_own_sizes(spec: EncoderSpec, arguments: Arguments) -> IntArray:
    (key, rows), labels = next(iter(spec.inputs.items())), labels_of(spec, arguments)
    if (first := arguments.get(key)) is not None:
        check_tensor(labels[0], first)
    given = None if spec.sizes_key is None else arguments.get(spec.sizes_key)
    if first is None or first.numel() == 0:
        return read_sizes(labels[-1], given)
    if callable(spec.sizes):
        given = spec.sizes(arguments.as_dict())
    if given is None and spec.sizes is not None:
        raise TypeError(f"{labels[-1]} is None, but {labels[0]} has shape {list(first.shape)}")
    return read_item_sizes(labels[0], first, rows, labels[-1], given)


def agree_on_call(spec: EncoderSpec, labels: list[str], metadata: Metadata, earlier: InputMetas | None) -> CallInfo:
    """Return the call of the ranks that have items, which must be alike. Ranks without items follow them."""
    has_items = np.array([len(sizes) > len(spec.inputs) for sizes in metadata.all_sizes])
    infos, leader = metadata.infos, metadata.info_of(has_items.argmax())
    if has_items.any() and len(infos) > 1:
        metadata.assert_same("the shape of an item's size", lambda info: list(info.inputs.size_shape), has_items)
        for index, label in enumerate(labels[:-1]):
            metadata.assert_same(label, lambda info: info.inputs.tensors[index], has_items)  # noqa: B023
        for name, value in leader.settings.items():  # An item is encoded with another rank's arguments.
            label = f"the argument {name}, which the spec does not describe,"
            metadata.assert_same(label, lambda info: info.settings.get(name, value), has_items)  # noqa: B023
    return CallInfo(
        leader.inputs if has_items.any() else _guess_metas(spec, labels[0], [info.inputs for info in infos], earlier),
        tuple(np.any([info.requires_grad for info in infos], axis=0).tolist()),
        leader.settings,
        frozenset(info.mode for info in infos),
        all(info.is_idle for info in infos),
    )


def _guess_metas(spec: EncoderSpec, label: str, given: list[Any], earlier: InputMetas | None) -> InputMetas:
    """Where no rank has items, take the metas of an empty tensor or of an `earlier` call."""
    offers = [metas for metas in given if metas.tensors[0] is not None]
    if earlier is not None:
        # An empty tensor of the usual shape is newer evidence of the dtype.
        usual = [metas for metas in offers if metas.tensors[0].shape == getattr(earlier.tensors[0], "shape", None)]
        return earlier._replace(tensors=(usual[0].tensors[0], *earlier.tensors[1:])) if usual else earlier
    if not offers:
        raise ValueError(
            f"no rank has items and no earlier call shows the shape of {label}; "
            "pass a tensor with no rows and the usual other sizes"
        )
    offer = max(offers, key=lambda metas: len(metas.tensors[0].shape))
    size_shape = np.shape(spec.multiple_of if spec.blank is None else spec.blank) or offer.size_shape
    sizes = offer.sizes or TensorMeta(torch.int64, (), offer.tensors[0].device_type)
    return InputMetas(offer.tensors, size_shape, sizes._replace(dtype=torch.int64))


def read_items(spec: EncoderSpec, size_shape: tuple[int, ...], by_replica: list[IntArray]) -> Items:
    inputs, size_columns = len(spec.inputs), int(np.prod(size_shape))
    columns = size_columns + 1 + inputs + len(spec.output_fields)
    table = np.concatenate([values[inputs:] for values in by_replica]).reshape(-1, columns)
    owners = np.repeat(np.arange(len(by_replica)), [(len(values) - inputs) // columns for values in by_replica])
    wholes = np.arange(len(table))
    if spec.split_slices:
        wholes = np.repeat(wholes, table[:, 0])
        table, owners = table[wholes], owners[wholes]
        table[:, 0] = 1
    rows = np.ascontiguousarray(table[:, size_columns + 1 :].T)
    return Items(
        owners=owners,
        sizes=table[:, :size_columns].reshape(-1, *size_shape),
        costs=table[:, size_columns].copy().view(np.float64),
        input_rows=rows[:inputs],
        output_rows=rows[inputs:],
        wholes=wholes,
        widths=np.stack([values[:inputs] for values in by_replica]),
    )
