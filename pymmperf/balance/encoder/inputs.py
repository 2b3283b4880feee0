"""Checking one rank's inputs, and learning every rank's items in one exchange."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.costs import FloatArray, costs_of
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import read_sizes
from pymmperf.distributed.sizes import Gathered
from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import IntArray, check_tensor


class InputForms(NamedTuple):
    tensors: tuple[TensorMeta | None, ...]
    size_shape: tuple[int, ...]
    """Of one item's size: () for a length, (k,) for a grid."""
    sizes: TensorMeta | None
    """Of the argument with the sizes, if that is a tensor."""


class CallForm(NamedTuple):
    """What one rank says of its call, beside the integers."""

    balancer: str
    has_gradients: bool
    inputs: InputForms
    needs_gradient: tuple[bool, ...]
    settings: dict[str, Any]
    mode: tuple[Any, ...]
    """Whatever else may change the kinds of tensor in the output."""


@dataclass(frozen=True)
class Items:
    """The items of all replicas, in order. With `split_slices`, each is one slice."""

    owners: IntArray
    sizes: IntArray
    costs: FloatArray
    input_rows: IntArray
    """[inputs, items]"""
    output_rows: IntArray
    """[output fields, items]"""
    wholes: IntArray
    """Equal for the slices of one video."""
    widths: IntArray
    """[replicas, inputs]: along `pad_dim`."""


def describe_inputs(spec: EncoderSpec, arguments: Arguments) -> tuple[InputForms, IntArray]:
    """This rank's forms, and its integers: the inputs' widths, then for each item its size, cost and rows."""
    tensors = [arguments.get(key) for key in spec.inputs]
    labels = [arguments.label(key) for key in spec.inputs]
    sizes = read_own_sizes(spec, arguments, labels[0], tensors[0])
    units, slices = sizes, np.ones(len(sizes), dtype=np.int64)
    if spec.split_slices and len(sizes):
        units, slices = np.column_stack([slices, sizes[:, 1:]]), sizes[:, 0]

    forms: list[TensorMeta | None] = []
    widths, columns = [], [sizes, costs_of(spec.cost, units).view(np.int64)]
    for index, (label, x, rows) in enumerate(zip(labels, tensors, spec.inputs.values(), strict=True)):
        columns.append(rows.counts(label, units))
        if index == 0 and len(empty := np.flatnonzero(columns[-1] * slices == 0)):
            raise ValueError(f"item {empty[0]}, of size {sizes[empty[0]].tolist()}, has no rows in {label}")
        if (
            len(sizes) == 0
            and getattr(x, "shape", None) == (0,)
            and (rows.dim not in (0, -1) or rows.pad_dim is not None)
        ):
            x = None  # torch.tensor([]) lacks the described dims, and means the same.
        if x is None and (index > 0 or len(sizes) == 0):
            forms.append(None)
        else:
            forms.append(rows.form(label, x, int(columns[-1] @ slices)))
        widths.append(0 if forms[-1] is None or rows.pad_dim is None else x.shape[rows.pad_dim])
    columns += [rows.counts(f"the output {key}".strip(), units) for key, rows in spec.output_fields.items()]

    given = None if spec.sizes_key is None else arguments.get(spec.sizes_key)
    sizes_form = TensorMeta(given.dtype, (), given.device.type) if isinstance(given, Tensor) else None
    size_shape = sizes.shape[1:] if len(sizes) else tuple(getattr(given, "shape", ())[1:])
    return InputForms(tuple(forms), size_shape, sizes_form), np.append(widths, np.column_stack(columns))


def read_own_sizes(spec: EncoderSpec, arguments: Arguments, first_label: str, first: Any) -> IntArray:
    if first is not None:
        check_tensor(first_label, first)
    is_empty = first is None or first.numel() == 0
    if spec.sizes is None:
        rows = next(iter(spec.inputs.values()))
        if not is_empty:
            rows.form(first_label, first, None)
        return rows.unit_sizes(first_label, 0 if is_empty else first.shape[rows.dim])
    if callable(spec.sizes):
        label, given = "sizes", None if is_empty else spec.sizes(arguments.as_dict())
    else:
        label, given = arguments.label(spec.sizes), arguments.get(spec.sizes)
    if given is None and not is_empty:
        raise TypeError(f"{label} is None, but {first_label} has shape {list(first.shape)}")
    sizes = read_sizes(label, given)
    if len(sizes) == 0:
        return sizes
    if np.ndim(spec.multiple_of) and sizes.shape[1:] != np.shape(spec.multiple_of):
        raise ValueError(f"{label} must be [items, {np.size(spec.multiple_of)}], got shape {list(sizes.shape)}")
    if spec.split_slices and sizes.ndim == 1:
        raise ValueError(f"{label} must be a grid whose first column counts slices, got shape {list(sizes.shape)}")
    if len(bad := np.flatnonzero((sizes % spec.multiple_of).reshape(len(sizes), -1).any(axis=1))):
        raise ValueError(f"{label}[{bad[0]}] = {sizes[bad[0]].tolist()} must be a multiple of {spec.multiple_of}")
    return sizes


def _has_items(spec: EncoderSpec, gathered: Gathered) -> np.ndarray:
    return np.array([len(values) > len(spec.inputs) for values in gathered.values])


def agree_on_settings(spec: EncoderSpec, gathered: Gathered) -> dict[str, Any]:
    """An item is encoded with another rank's arguments, so they must be its owner's. Empty ranks follow."""
    has_items = _has_items(spec, gathered)
    settings: dict[str, Any] = gathered.forms[gathered.form_of[has_items.argmax()]].settings
    for name, value in settings.items() if has_items.any() and len(gathered.forms) > 1 else ():
        label = f"the argument {name}, which the spec does not describe,"
        gathered.agreed(lambda form: form.settings.get(name, value), label, has_items)  # noqa: B023
    return settings


def agree_on_forms(spec: EncoderSpec, labels: list[str], gathered: Gathered, earlier: InputForms | None) -> InputForms:
    """The forms of the ranks that have items. If none has any, those of an empty tensor or of an `earlier` call."""
    gathered.agreed(lambda form: form.balancer, "the encoder that is called")
    gathered.agreed(lambda form: form.has_gradients, "torch.is_grad_enabled()")
    has_items = _has_items(spec, gathered)
    if has_items.any():
        gathered.agreed(lambda form: list(form.inputs.size_shape), "the shape of an item's size", has_items)
        for index, label in enumerate(labels):
            gathered.agreed(lambda form: form.inputs.tensors[index], label, has_items)  # noqa: B023
        return gathered.forms[gathered.form_of[has_items.argmax()]].inputs

    offers = [form.inputs for form in gathered.forms if form.inputs.tensors[0] is not None]
    if earlier is None and not offers:
        raise ValueError(
            f"no rank has items and no earlier call shows the shape of {labels[0]}; "
            "pass a tensor with no rows and the usual other sizes"
        )
    if earlier is None:
        offer = max(offers, key=lambda forms: len(forms.tensors[0].shape))
        size_shape = np.shape(spec.multiple_of if spec.blank is None else spec.blank) or offer.size_shape
        sizes = offer.sizes or TensorMeta(torch.int64, (), offer.tensors[0].device_type)
        return InputForms(offer.tensors, size_shape, sizes._replace(dtype=torch.int64))
    # An empty tensor of the usual shape is newer evidence of the dtype.
    usual = [forms for forms in offers if forms.tensors[0].shape == getattr(earlier.tensors[0], "shape", None)]
    return earlier._replace(tensors=(usual[0].tensors[0], *earlier.tensors[1:])) if usual else earlier


def read_items(spec: EncoderSpec, forms: InputForms, by_replica: list[IntArray]) -> Items:
    inputs, size_columns = len(spec.inputs), int(np.prod(forms.size_shape))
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
        sizes=table[:, :size_columns].reshape(-1, *forms.size_shape),
        costs=table[:, size_columns].copy().view(np.float64),
        input_rows=rows[:inputs],
        output_rows=rows[inputs:],
        wholes=wholes,
        widths=np.stack([values[:inputs] for values in by_replica]),
    )
