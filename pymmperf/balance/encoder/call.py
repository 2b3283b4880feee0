"""One balanced call of an encoder. It holds its own plan, so any number may be waiting for their backward pass."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf.balance.encoder import crops
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.inputs import CallInfo, input_meta
from pymmperf.balance.encoder.outputs import Leaf, find_leaves, label_of
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Assignment, Items, Placement
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.rows import Rows, lengths_of
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.groups import current_device
from pymmperf.distributed.tensor_meta import TensorMeta, dummy_like, needing_gradient, resized, without_rows
from pymmperf.ops.checks import IntArray


class EncoderCall:
    def __init__(
        self,
        spec: EncoderSpec,
        placement: Placement,
        group: dist.ProcessGroup,
        info: CallInfo,
        items: Items,
        assignment: Assignment,
        exchange: ExchangePlan | None = None,
    ) -> None:
        self._spec, self.info, self.items, self.assignment = spec, info, items, assignment
        self._replicas, self._owner = placement.encoder_count, int(placement.owner_of[group.rank()])
        self.exchange = exchange or placement.exchange_plan(items.owners, assignment.after, group)
        self._encoded = self.exchange.received
        self.is_idle = len(self._encoded) == 0
        """Whether this rank has nothing to encode."""
        self.widths = items.widths[items.owners[self._encoded]].max(axis=0, initial=0)
        """To which this rank's inputs are padded."""
        self.has_dummies = not np.bincount(assignment.after, minlength=self._replicas).all()
        self.received: list[Tensor] | None = None
        """The inputs that this rank encodes, once they are dispatched."""
        self.anchors: list[Tensor] = []
        """Tensors that must take part in the backward pass, though the features may not depend on them."""

    def dispatch(self, arguments: Arguments | None) -> None:
        """Replace this rank's own items in `arguments` by those that it encodes. A rank that has raised passes None."""
        spec, items, own = self._spec, self.items, self.exchange.owned
        described = enumerate(zip(spec.inputs.items(), self.info.inputs.tensors, strict=True))
        given = [(index, key, rows, meta) for index, ((key, rows), meta) in described if meta is not None]
        tensors, widest = [], items.widths.max(axis=0).tolist()
        if spec.sized_dims:
            widest[0] = int(items.sizes.max(initial=0))
        for index, _, rows, meta in given:
            if arguments is None:
                x = meta.invalid(rows.dims(len(meta.shape))[0], int(items.input_rows[index, own].sum()), widest[index])
            else:
                x = self._own_input(arguments, index, items.sizes[own])
            if rows.pad_dim is not None and not self.exchange.is_identity:
                x = resized(x, rows.pad_dim, widest[index], rows.fill)
            tensors.append(needing_gradient(x, self.info.requires_grad[index]))
        lengths, dims = [items.input_rows[index] for index, *_ in given], [rows.dim for _, _, rows, _ in given]
        is_flat = bool(spec.sized_dims) and not (self.exchange.is_identity and len(own))
        if is_flat:
            tensors[0] = crops.flattened(tensors[0], given[0][3], spec.sized_dims, items.sizes[own])
            lengths[0] = crops.lengths(given[0][3], items.sizes)
        self.received = self.exchange.dispatch(tensors, lengths, dim=dims)
        if arguments is None:
            return

        sizes = self._encoded_sizes() if len(self._encoded) else self._dummy_size()
        for key in spec.inputs:
            arguments.drop(key)
        for (index, key, rows, meta), x in zip(given, self.received, strict=True):
            if index == 0 and is_flat:
                if self.is_idle:
                    x = torch.cat([x, dummy_like(x, 0, int(crops.lengths(meta, sizes)[0]))])
                x = crops.padded(x, meta, spec.sized_dims, sizes, rows.fill)
            elif self.is_idle:
                x = _with_dummy(x, rows, sizes, widest[index])
            elif rows.pad_dim is not None:
                x = resized(x, rows.pad_dim, int(self.widths[index]), rows.fill)
            arguments.set(key, x)
        self._describe_sizes(arguments, sizes, self.received[0].device)
        for name, value in arguments.settings(spec.argument_keys).items() if len(own) == 0 else ():
            if self.info.settings.get(name, value) != value:
                arguments.set(name, self.info.settings[name])

    def _own_input(self, arguments: Arguments, index: int, sizes: IntArray) -> Tensor:
        key, meta = list(self._spec.inputs)[index], self.info.inputs.tensors[index]
        assert meta is not None
        x, label = arguments.get(key), arguments.label(key)
        if len(sizes) == 0:
            return without_rows(x if self._owner >= 0 else None, meta)
        if (found := input_meta(self._spec, index, label, x, None, sizes)) != meta:
            raise ValueError(f"{label} is {found}, but the batch had announced {meta}")
        return x

    def join_inner_exchanges(self, encoder: nn.Module) -> None:
        """Take part in any exchanges that are left between `dispatch` and `combine`, without running the encoder."""

    def _encoded_sizes(self) -> IntArray:
        sizes = self.items.sizes[self._encoded]
        if self._spec.split_slices:
            _, firsts, counts = np.unique(self.items.wholes[self._encoded], return_index=True, return_counts=True)
            sizes = np.column_stack([counts, sizes[firsts, 1:]])
        return sizes

    def _dummy_size(self) -> IntArray:
        size = self._spec.multiple_of if self._spec.blank is None else self._spec.blank
        return np.broadcast_to(size, (1, *(self.info.inputs.size_shape or np.shape(size)))).astype(np.int64)

    def _describe_sizes(self, arguments: Arguments, sizes: IntArray, input_device: torch.device) -> None:
        spec, meta = self._spec, self.info.inputs.sizes

        @cache
        def as_tensor() -> Tensor:
            device = input_device if meta is None else current_device(meta.device_type)
            on_host = torch.tensor(sizes, dtype=torch.int64 if meta is None else meta.dtype, device="cpu")
            return on_host.to(device, non_blocking=True)

        if spec.sizes_key is not None:
            arguments.set(spec.sizes_key, sizes.tolist() if meta is None else as_tensor())
        for key, make in spec.derived.items():
            if make is None:
                arguments.drop(key)
            else:
                arguments.set(key, make(as_tensor()))

    def check_output(self, output: Any) -> tuple[list[Leaf], list[TensorMeta]]:
        leaves, metas, fields = find_leaves(self._spec, output), [], list(self._spec.output_fields.values())
        for path, field, x in leaves:
            rows, expected = fields[field], int(self.items.output_rows[field, self._encoded].sum())
            metas.append(rows.checked_meta(label_of(path), x, expected if len(self._encoded) else None))
            if rows.pad_dim is not None and len(self._encoded):
                width = self._output_width(rows, self.widths)
                if x.shape[rows.pad_dim] != width:
                    raise ValueError(
                        f"{label_of(path)} has shape {list(x.shape)}, but should be {width} along dim {rows.pad_dim}"
                    )
        return leaves, metas

    def check_dummy(self, leaves: list[Leaf]) -> None:
        for leaf in leaves if self.is_idle else ():
            if leaf.tensor.requires_grad and not leaf.tensor.detach().isfinite().all():
                raise ValueError(
                    f"{label_of(leaf.path)} is not finite for a dummy item of size {self._dummy_size()[0].tolist()}, "
                    "which would spoil the gradients; give the spec a larger blank"
                )

    def invalid_output(self, field: int, meta: TensorMeta) -> Tensor:
        """Return NaN in the shape of an output that this rank has failed to make."""
        rows = list(self._spec.output_fields.values())[field]
        width = 0 if rows.pad_dim is None else self._output_width(rows, self.widths)
        return meta.invalid(
            rows.dims(len(meta.shape))[0], int(self.items.output_rows[field, self._encoded].sum()), width
        )

    def _output_width(self, rows: Rows, input_widths: IntArray) -> int:
        width = int(input_widths[self._spec.padded_input])
        return width if rows.width is None or width == 0 else int(rows.width(width))

    def combine(
        self, leaves: list[Leaf], anchors: Sequence[Tensor], lengths: Sequence[IntArray] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features of this rank's own items, and the exchange's results. `lengths` overrule the spec's."""
        items, all_fields = self.items, list(self._spec.output_fields.values())
        # The exchange gives unused outputs a gradient of zero. DDP and FSDP2 need that not to depend on the plan.
        if self.exchange.is_identity and len(leaves) == 1 and not anchors and not self.has_dummies:
            return [leaves[0].tensor], []
        tensors, fields = [], [all_fields[leaf.field] for leaf in leaves]
        for leaf, rows in zip(leaves, fields, strict=True):
            x = leaf.tensor if len(self._encoded) else leaf.tensor.narrow(rows.dim, 0, 0)
            if rows.pad_dim is not None:
                x = resized(x, rows.pad_dim, self._output_width(rows, items.widths.max(axis=0)), rows.fill)
            tensors.append(x)
        lengths = lengths or [items.output_rows[leaf.field] for leaf in leaves]
        results = self.exchange.combine(tensors, lengths, dim=[rows.dim for rows in fields], anchors=anchors)
        own_widths = items.widths[self._owner] * (self._owner >= 0)
        features = [
            x if rows.pad_dim is None else resized(x, rows.pad_dim, self._output_width(rows, own_widths))
            for x, rows in zip(results, fields, strict=True)
        ]
        return features, results

    def report(self) -> BalanceReport:
        loads = (np.bincount(each, self.items.costs, self._replicas).astype(np.float64) for each in self.assignment)
        before, after = (each[None] for each in loads)
        moved = int((self.assignment.before != self.assignment.after).sum())
        return BalanceReport.of_loads(before, after, len(self.items.owners), moved, self.exchange.bytes_moved)


def _with_dummy(empty: Tensor, rows: Rows, size: IntArray, width: int) -> Tensor:
    """Encoders refuse empty input, and DDP and FSDP2 need every rank to use every parameter."""
    if rows.pad_dim is not None:
        empty = resized(empty, rows.pad_dim, width or int(lengths_of(size)[0]))
    return torch.cat([empty, dummy_like(empty, rows.dim, int(rows.counts("the dummy item", size)[0]))], rows.dim)
