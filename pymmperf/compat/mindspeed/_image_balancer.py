"""The balancer that moves images inside a forward pass."""

import warnings
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.balance.rows import Rows, lengths_of, read_sizes
from pymmperf.compat import _host
from pymmperf.compat._exchange import TensorsInfo, matched_tensors
from pymmperf.compat.mindspeed._balancer import PLACES, VIDEO_KEYS, ImageDataBalance
from pymmperf.compat.mindspeed._sorting import run_algorithm
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.groups import apart_from_ddp
from pymmperf.distributed.metadata import all_gather_metadata, comparable
from pymmperf.distributed.tensor_meta import dummy_like
from pymmperf.ops.checks import IntArray, as_float
from pymmperf.ops.rank_table.balance import sum_by_rank

_MAX_OPEN_PLANS = 64


@dataclass(frozen=True, eq=False)
class _OpenPlan:
    exchange: ExchangePlan
    feature_rows: IntArray
    rows_by_rank: IntArray
    results: list[weakref.ref[Tensor]]

    def is_in_use(self) -> bool:
        """A caller that has let go of the images and their grid has probably given up on that call."""
        return any(result() is not None for result in self.results)


class MBSImageDataBalance(ImageDataBalance):
    """Moves images among the data-parallel ranks before the encoder, and their features back after it."""

    def __init__(
        self, sorting_algo_name: str, spatial_merge_size: float = 1.0, *, blank_when_idle: bool = False
    ) -> None:
        """`blank_when_idle` gives a rank without images one dummy cell, for encoders that refuse empty input."""
        if (merge := as_float("spatial_merge_size", spatial_merge_size)) < 1 or not merge.is_integer():
            raise ValueError(f"spatial_merge_size must be a positive whole number, got {spatial_merge_size}")
        super().__init__(sorting_algo_name, need_rev=True, merge_down_ratio=merge**2)
        self._merge, self._blank_when_idle = int(merge), blank_when_idle
        self._open: deque[_OpenPlan] = deque(maxlen=_MAX_OPEN_PLANS)
        self._latest: list[_OpenPlan] = []

    @staticmethod
    def _group() -> dist.ProcessGroup:
        return apart_from_ddp(_host.group("dp"))

    def get_image_balance_data(self, image_batch: Mapping[str, Any], data_type: str = "image") -> tuple[Tensor, Tensor]:
        """The `(pixel_values, image_grid_thw)` to encode here: by source rank, then in the algorithm's order."""
        with all_gather_metadata(group := self._group()) as metadata:
            metadata.same["the sorting algorithm"] = comparable(self.sorting_algo)
            metadata.same.update(spatial_merge_size=self._merge, blank_when_idle=bool(self._blank_when_idle))
            given = {key: image_batch.get(key, image_batch.get(other)) for key, other in VIDEO_KEYS.items()}
            lengths = lengths_of(read_sizes("image_grid_thw", given["image_grid_thw"]))
            if given["pixel_values"] is not None or len(lengths):
                Rows().checked_meta("pixel_values", given["pixel_values"], int(lengths.sum()))
            if (lengths % self._merge**2).any():
                raise ValueError(f"images of {lengths.tolist()} patches do not merge {self._merge} by {self._merge}")
            metadata.info, metadata.sizes = TensorsInfo.of(given), lengths
        tensors, by_rank = matched_tensors(metadata, given), metadata.all_sizes
        if len(tensors) < len(VIDEO_KEYS):
            raise ValueError("no rank has pixel_values and image_grid_thw; pass empty tensors for no images")
        lengths = np.concatenate(by_rank)
        owners = np.repeat(np.arange(group.size()), [len(each) for each in by_rank])
        destinations, places = run_algorithm(self.sorting_algo, owners, lengths, group.size())
        plan, feature_rows = ExchangePlan(owners, destinations, group, [places, owners]), lengths // self._merge**2
        pixels, grid = plan.dispatch([tensors[key] for key in VIDEO_KEYS], [lengths, np.ones_like(lengths)])

        rows_by_rank = sum_by_rank(feature_rows, destinations, group.size())
        if self._blank_when_idle:
            rows_by_rank[np.bincount(destinations, minlength=group.size()) == 0] = 1
            if len(grid) == 0:
                pixels = torch.cat([pixels, dummy_like(pixels, 0, self._merge**2)])
                grid = grid.new_tensor([[1, self._merge, self._merge]])
        self._latest = [_OpenPlan(plan, feature_rows, rows_by_rank, [weakref.ref(pixels), weakref.ref(grid)])]
        self._open += self._latest
        self.state_buffer[data_type] = {PLACES: torch.from_numpy(places[plan.received])}
        return pixels, grid

    def reverse_img_balance_data(
        self, hidden_state: Tensor, deepstack_feature_lists: Sequence[Tensor] | None, require_grad: bool | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return features to their owners, by the unreversed plan that fits every rank's number of rows.

        If several fit, it warns and takes the oldest whose images are still held.
        The results need a gradient if the inputs do, unless `require_grad` is False.
        """
        with all_gather_metadata(self._group()) as metadata:
            given = {f"deepstack_feature_lists[{i}]": x for i, x in enumerate(deepstack_feature_lists or ())}
            given, own_rows = {"hidden_state": hidden_state, **given}, 0 if hidden_state is None else len(hidden_state)
            if require_grad is False:
                given = {name: x.detach() if isinstance(x, Tensor) else x for name, x in given.items()}
            metadata.info, metadata.sizes = (
                TensorsInfo.of(given, own_rows),
                [own_rows, *(plan.is_in_use() for plan in self._open)],
            )
        tensors, (rows, *in_use) = matched_tensors(metadata, given), np.stack(metadata.all_sizes).T
        by_use = sorted(zip(self._open, in_use, strict=True), key=lambda pair: not pair[1].all())
        fitting = [plan for plan, _ in by_use if np.array_equal(plan.rows_by_rank, rows)]
        if len(fitting) > 1:
            warnings.warn("several unreversed calls fit these features; reverse each call, in order", stacklevel=2)
        if fitting:
            self._open.remove(plan := fitting[0])
        elif not self._latest or not np.array_equal((plan := self._latest[0]).rows_by_rank, rows):
            expected = f"{self._latest[0].rows_by_rank.tolist()} are expected" if self._latest else "nothing was moved"
            raise ValueError(f"the ranks' features have {rows.tolist()} rows, but {expected}")
        features = [x if len(plan.exchange.received) else x[:0] for x in tensors.values()]
        hidden, *deepstack = plan.exchange.combine(features, [plan.feature_rows] * len(features))
        return hidden, deepstack
