"""One balanced call of an encoder. It holds its own plan, so any number may be waiting for their backward pass."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.inputs import InputForms, Items
from pymmperf.balance.encoder.outputs import Leaf, find_leaves, label_of
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.rows import Rows, lengths_of
from pymmperf.distributed.delivery import Cut, Trip
from pymmperf.distributed.groups import current_device
from pymmperf.distributed.tensor_meta import TensorMeta, dummy_like, needing_gradient, resized, without_rows
from pymmperf.ops.checks import IntArray


class Call:
    def __init__(
        self, spec: EncoderSpec, placement: Placement, forms: InputForms, items: Items, tolerance: float
    ) -> None:
        self._spec, self._placement, self.forms, self.items = spec, placement, forms, items
        self._start = placement.unbalanced(items.owners)
        self.encoders = placement.balanced(self._start, items.costs, items.input_rows[0], tolerance)
        self.encoded = np.flatnonzero(self.encoders == placement.encoder)
        self._stays_home = placement.is_data_parallel and np.array_equal(self.encoders, items.owners)
        self._widths = self._held_widths()
        self.has_blanks = not np.bincount(self.encoders, minlength=placement.encoder_count).all()
        self._bytes_moved = 0
        self.received: list[Tensor] = []

    def _held_widths(self) -> IntArray:
        """To which this rank's inputs are padded."""
        return self.items.widths[self.items.owners[self.encoded]].max(axis=0, initial=0)

    @property
    def outward(self) -> Trip:
        return self._placement.outward(self.items.owners, self.encoders)

    @property
    def homeward(self) -> Trip:
        return self._placement.homeward(self.items.owners, self.encoders)

    def send_inputs(self, arguments: Arguments, needs_gradient: list[bool]) -> None:
        """Replace this rank's own items in `arguments` by those that it encodes."""
        spec, items = self._spec, self.items
        has_items = bool((items.owners == self._placement.owner).any())
        described = zip(spec.inputs.items(), self.forms.tensors, strict=True)
        given = [(index, key, rows, form) for index, ((key, rows), form) in enumerate(described) if form is not None]
        tensors, cuts = [], []
        for index, key, rows, form in given:
            dim, pad_dim = rows.dims(len(form.shape))
            x = arguments.get(key) if self._placement.owner >= 0 else None
            x = x if has_items and x is not None else without_rows(x, form)
            if pad_dim is not None and not self._stays_home:
                x = resized(x, pad_dim, int(items.widths[:, index].max()), rows.fill)
            tensors.append(needing_gradient(x, needs_gradient[index]))
            cuts.append(Cut(dim, items.input_rows[index]))
        if not self._stays_home:
            trip = self.outward
            self._bytes_moved += trip.forward.bytes_moved(tensors, cuts)
            tensors = trip(tensors, cuts)
        self.received = tensors

        sizes = self._encoded_sizes() if len(self.encoded) else self._blank_size()
        for key in spec.inputs:
            arguments.drop(key)
        for (index, key, rows, _), x in zip(given, self.received, strict=True):
            if len(self.encoded) == 0:
                x = self._with_blank(x, rows, sizes, int(items.widths[:, index].max()))
            elif rows.pad_dim is not None:
                x = resized(x, rows.pad_dim, int(self._widths[index]), rows.fill)
            arguments.set(key, x)
        self._describe_sizes(arguments, sizes)

    def _encoded_sizes(self) -> IntArray:
        sizes = self.items.sizes[self.encoded]
        if self._spec.split_slices:
            _, firsts, counts = np.unique(self.items.wholes[self.encoded], return_index=True, return_counts=True)
            sizes = np.column_stack([counts, sizes[firsts, 1:]])
        return sizes

    def _blank_size(self) -> IntArray:
        size = self._spec.multiple_of if self._spec.blank is None else self._spec.blank
        return np.broadcast_to(size, (1, *(self.forms.size_shape or np.shape(size)))).astype(np.int64)

    @staticmethod
    def _with_blank(empty: Tensor, rows: Rows, size: IntArray, width: int) -> Tensor:
        """Encoders refuse empty input, and DDP and FSDP2 need every rank to use every parameter."""
        if rows.pad_dim is not None:
            empty = resized(empty, rows.pad_dim, width or int(lengths_of(size)[0]))
        return torch.cat([empty, dummy_like(empty, rows.dim, int(rows.counts("the blank item", size)[0]))], rows.dim)

    def _describe_sizes(self, arguments: Arguments, sizes: IntArray) -> None:
        spec, form = self._spec, self.forms.sizes

        @cache
        def as_tensor() -> Tensor:
            """Only on demand, since the copy waits for the device."""
            device = self.received[0].device if form is None else current_device(form.device_type)
            return torch.tensor(sizes, dtype=torch.int64 if form is None else form.dtype, device=device)

        if spec.sizes_key is not None:
            arguments.set(spec.sizes_key, sizes.tolist() if form is None else as_tensor())
        for key, make in spec.derived.items():
            if make is None:
                arguments.drop(key)
            else:
                arguments.set(key, make(as_tensor()))

    def check_output(self, output: Any) -> tuple[list[Leaf], list[TensorMeta]]:
        leaves, forms, fields = find_leaves(self._spec, output), [], list(self._spec.output_fields.values())
        for leaf in leaves:
            rows, expected = fields[leaf.field], int(self.items.output_rows[leaf.field, self.encoded].sum())
            forms.append(rows.form(label_of(leaf.path), leaf.tensor, expected if len(self.encoded) else None))
            if rows.pad_dim is not None and len(self.encoded):
                width = self._output_width(rows, self._widths)
                if leaf.tensor.shape[rows.pad_dim] != width:
                    label, shape = label_of(leaf.path), list(leaf.tensor.shape)
                    raise ValueError(f"{label} has shape {shape}, but should be {width} along dim {rows.pad_dim}")
        return leaves, forms

    def check_blank(self, leaves: list[Leaf]) -> None:
        for leaf in leaves if len(self.encoded) == 0 else ():
            if leaf.tensor.requires_grad and not leaf.tensor.detach().isfinite().all():
                raise ValueError(
                    f"{label_of(leaf.path)} is not finite for a blank item of size {self._blank_size()[0].tolist()}, "
                    "which would spoil the gradients; give the spec a larger blank"
                )

    def _output_width(self, rows: Rows, input_widths: IntArray) -> int:
        width = int(input_widths[self._spec.padded_input])
        return width if rows.width is None or width == 0 else int(rows.width(width))

    def return_features(
        self, leaves: list[Leaf], anchors: list[Tensor], counts: IntArray | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The features of this rank's own items, and the trip's own results. `counts` overrule the spec's."""
        items, placement, fields = self.items, self._placement, list(self._spec.output_fields.values())
        # The trip gives unused outputs a gradient of zero. DDP and FSDP2 need that not to depend on the plan.
        if self._stays_home and len(leaves) == 1 and not anchors and not self.has_blanks:
            return [leaf.tensor for leaf in leaves], []
        tensors, cuts = [], []
        for index, leaf in enumerate(leaves):
            rows = fields[leaf.field]
            dim, pad_dim = rows.dims(leaf.tensor.dim())
            x = leaf.tensor if len(self.encoded) else leaf.tensor.narrow(dim, 0, 0)
            if pad_dim is not None:
                x = resized(x, pad_dim, self._output_width(rows, items.widths.max(axis=0)), rows.fill)
            tensors.append(x)
            cuts.append(Cut(dim, items.output_rows[leaf.field] if counts is None else counts[index]))
        trip = self.homeward
        self._bytes_moved += trip.forward.bytes_moved(tensors, cuts)
        results = trip(tensors, cuts, anchors)
        own_widths = items.widths[placement.owner] * (placement.owner >= 0)
        features = [
            x if rows.pad_dim is None else resized(x, rows.pad_dim, self._output_width(rows, own_widths))
            for x, rows in zip(results, (fields[leaf.field] for leaf in leaves), strict=True)
        ]
        return features, results

    def report(self) -> BalanceReport:
        before, after = (self._placement.loads(self.items.costs, each)[None] for each in (self._start, self.encoders))
        moved = int((self.encoders != self._start).sum())
        return BalanceReport.of_loads(before, after, len(self._start), moved, self._bytes_moved)
