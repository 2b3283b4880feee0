"""One balanced call of an encoder whose images may be cut. The exchange's items are then runs of cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf.balance.encoder import crops
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.attention import KeyExchange
from pymmperf.balance.encoder.call import EncoderCall
from pymmperf.balance.encoder.inputs import CallInfo
from pymmperf.balance.encoder.pieces import Geometry, Runs, Share, plan_runs
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Assignment, Items, Placement
from pymmperf.balance.report import BalanceReport
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.tensor_meta import FREE, TensorMeta, dummy_like, needing_gradient
from pymmperf.distributed.transfers import Transfers
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments import take_segments

KEYWORD = "pymmperf_pieces"
"""Carries `Pieces` to the encoder, whose first input then holds the patches that have stayed on this rank."""


class Pieces:
    """What this rank encodes in one call. It is a plain class, since FSDP2 would rebuild a tuple or a dataclass."""

    def __init__(
        self, share: Share, keys: KeyExchange | None = None, arriving: Callable[[], Tensor] | None = None
    ) -> None:
        """`arriving` waits for the patches that follow the kept ones. If one rank has it or `keys`, all do."""
        self.share, self.keys, self.arriving = share, keys, arriving
        self.is_taken = False


class Cutting(NamedTuple):
    """What the planner needs to know of an encoder."""

    geometry: Geometry
    feature_width: int
    """The values in all outputs for one cell."""
    work_per_byte: dict[str, int]

    def plan(self, images: Items, world_size: int, pixels: int, dtype: torch.dtype, is_cpu: bool) -> Runs:
        """`pixels` is the number of values in one patch."""
        geometry, cell_rows = self.geometry, self.geometry.merge**2
        per_value = self.work_per_byte["cpu" if is_cpu else "accelerator"] * dtype.itemsize
        move_cost = per_value * (cell_rows * pixels + self.feature_width)
        key_cost = per_value * cell_rows * 2 * geometry.width * geometry.full_blocks
        shapes = geometry.shapes(images.sizes)
        return plan_runs(geometry, shapes, images.costs, images.owners, world_size, move_cost, key_cost)


class PieceCall(EncoderCall):
    def __init__(
        self,
        cutting: Cutting,
        spec: EncoderSpec,
        placement: Placement,
        group: dist.ProcessGroup,
        info: CallInfo,
        images: Items,
    ) -> None:
        geometry, rank, meta = cutting.geometry, group.rank(), info.inputs.tensors[0]
        assert meta is not None
        self._geometry, self._meta, self._images = geometry, meta, images
        shapes, cell_rows = geometry.shapes(images.sizes), geometry.merge**2
        pixels = geometry.patch**2 * int(np.prod([n for n in meta.shape if n != FREE]))
        runs = self._runs = cutting.plan(images, group.size(), pixels, meta.dtype, meta.device_type == "cpu")

        owners, cells = images.owners[runs.images], shapes.prod(axis=1)[runs.images]
        items = replace(
            images,
            owners=owners,
            costs=images.costs[runs.images] * runs.lengths / cells,
            input_rows=runs.lengths[None] * cell_rows,
            output_rows=images.output_rows[:, runs.images] // cells * runs.lengths,
        )
        moved = np.flatnonzero(owners != runs.ranks)
        # The runs that stay come first, so that they can be embedded while the others are on their way.
        exchange = ExchangePlan(owners, runs.ranks, group, order=[owners != rank] if len(moved) else None)
        super().__init__(spec, placement, group, info, items, Assignment(owners, runs.ranks), exchange)
        own = runs.select(exchange.received)
        self._kept = exchange.received[owners[exchange.received] == rank]
        self._pixels = self._keys = None
        if len(moved):
            arrivals = exchange.received[len(self._kept) :]
            transfers = Transfers(moved, owners[moved], runs.ranks[moved], exchange.owned, arrivals, group)
            self._pixels = ExchangePlan.from_transfers(len(owners), transfers)
        if len(runs.images) > len(shapes) and geometry.full_blocks:
            self._keys = KeyExchange(runs, own.images[np.diff(own.images, prepend=-1) != 0], cell_rows, group)
        if not len(own.images):
            shapes = np.ones((1, 2), dtype=np.int64)
            own = Runs.whole(shapes, np.array([rank]))
        self._share, self._group_size = Share(geometry, shapes, own), group.size()
        self._arriving: Callable[[], Tensor] | None = None

    def dispatch(self, arguments: Arguments | None) -> None:
        """Start the exchange of the pixels. The encoder waits for it when it has embedded the ones that stay."""
        spec, lengths, owned = self._spec, self.items.input_rows[0], self.exchange.owned
        sizes = self._images.sizes[np.unique(self._runs.images[owned])]
        if arguments is not None:
            x = needing_gradient(self._own_input(arguments, 0, sizes), self.info.requires_grad[0])
        else:
            x = self._meta.invalid(
                0, len(sizes) if spec.sized_dims else int(lengths[owned].sum()), sizes.max(initial=0)
            )
        if spec.sized_dims:
            x = crops.as_patches(x, sizes, self._geometry.patch)
        if self._pixels is not None:
            wait = self._pixels.dispatch([x], [lengths], async_op=True).wait
            self._arriving = cache(lambda: wait()[0])
            x = take_segments(x, starts_of(lengths[owned])[np.searchsorted(owned, self._kept)], lengths[self._kept])
            if x.requires_grad:  # Waiting saves a tensor, which checkpointing would miss when it repeats the encoder.
                self._arriving()
        self.exchange.started += 1
        if arguments is None:
            return
        if self.is_idle:
            x = torch.cat([x, dummy_like(x, 0, self._share.patches)])
        self.received = [x]
        for key in spec.derived:
            arguments.drop(key)
        arguments.set(next(iter(spec.inputs)), x)
        arguments.set(KEYWORD, Pieces(self._share, self._keys, self._arriving))

    @torch.no_grad()
    def join_inner_exchanges(self, encoder: nn.Module) -> None:
        """Send NaN for the keys that this rank still owes. An idle rank owes none, but has to take part."""
        if self._arriving is not None:
            self._arriving()
        if (keys := self._keys) is not None:
            autocasts: list[Any] = [dtype for mode in self.info.mode for dtype in mode[-1] if dtype]  # type: ignore[attr-defined]
            dtype = autocasts[0] if autocasts else next(p.dtype for p in encoder.parameters() if p.is_floating_point())
            key = TensorMeta(dtype, (FREE, self._geometry.width), self._meta.device_type).invalid(0, keys.held_rows)
            while keys.plan.started < self._geometry.full_blocks:
                keys.plan.dispatch([key, key], [keys.lengths] * 2)

    def report(self) -> BalanceReport:
        images, ranks, _ = self._runs.pieces(self._group_size)
        plans: Sequence[Any] = self._pixels, self._keys and self._keys.plan
        return replace(
            report := super().report(),
            items=len(self._images.owners),
            items_moved=len(np.unique(images[ranks != self._images.owners[images]])),
            bytes_moved=report.bytes_moved + sum(plan.bytes_moved for plan in plans if plan is not None),
            cuts=len(images) - len(self._images.owners),
        )
