"""`BaseDataBalance`, with the flow that a user's own balancer builds on."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.compat import _host
from pymmperf.compat._exchange import TensorsInfo, matched_tensors
from pymmperf.compat.mindspeed._sorting import SORTING_ALGO_FUNC, as_rows, make_table, read_buckets
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.metadata import all_gather_metadata, comparable
from pymmperf.distributed.ragged import ragged_all_gather

PLACES = "balance_data_mapping_index"
VIDEO_KEYS = {"pixel_values": "pixel_values_videos", "image_grid_thw": "video_grid_thw"}


class BaseDataBalance(ABC):
    """Every rank learns all lengths, runs the same algorithm on them, and sends its items accordingly."""

    def __init__(self, sorting_algo_name: str, need_rev: bool = False, merge_down_ratio: float = 1.0) -> None:
        if sorting_algo_name not in SORTING_ALGO_FUNC:
            raise KeyError(f"no sorting algorithm is named {sorting_algo_name!r}; there are {list(SORTING_ALGO_FUNC)}")
        self.sorting_algo = SORTING_ALGO_FUNC[sorting_algo_name]
        self.state_buffer: dict[str, dict[str, Any]] = {}
        self.need_rev, self.merge_down_ratio = need_rev, merge_down_ratio

    @staticmethod
    @abstractmethod
    def _split_batch_data(datas: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
        """(each field as a tensor with a row for each item, or as a tensor for each item; lengths [items, k])"""

    @abstractmethod
    def _all_gather_data_lengths(
        self, data_lengths: Tensor, num_replicas: int, dp_process_group: Any
    ) -> tuple[Any, Tensor]:
        """(each rank's lengths, the algorithm's table)"""

    @staticmethod
    @abstractmethod
    def _rank_table_mapping(rank_table: Any, dp_rank: int) -> tuple[list[Tensor], Any]:
        """From the algorithm's result: (this rank's items by destination, each rank's rows of the table)"""

    def _data_balance(
        self,
        data_lengths: Tensor,
        datas: Mapping[str, Tensor | Sequence[Tensor]],
        dp_process_group: Any = None,
        data_type: str = "Unknown data",
        **kwargs: Any,
    ) -> dict[str, list[Tensor]]:
        """From what `_split_batch_data` gives, each field's tensors by source rank."""
        group = _host.group("dp") if dp_process_group is None else dp_process_group
        _, table = self._all_gather_data_lengths(data_lengths, group.size(), group)
        with all_gather_metadata(group) as metadata:
            _, buckets = self._rank_table_mapping(self.sorting_algo(table, group.size(), **kwargs), group.rank())
            owners = as_rows(table)[:, 0]
            destinations, places = read_buckets(self.sorting_algo, buckets, owners, group.size())
            given = {
                name: x if isinstance(x, Tensor) else torch.cat(list(x)) if x else None for name, x in datas.items()
            }
            metadata.same["the sorting algorithm"], metadata.info = comparable(self.sorting_algo), TensorsInfo.of(given)
            metadata.same_data["result of the sorting algorithm"] = destinations, places
            metadata.sizes = np.transpose(
                [[1 if isinstance(x, Tensor) else len(item) for item in x] for x in datas.values()]
            )
        tensors, plan = matched_tensors(metadata, given), ExchangePlan(owners, destinations, group, [places, owners])
        rows = np.concatenate(metadata.all_sizes).reshape(len(owners), len(tensors)).T
        self.state_buffer.setdefault(data_type, {})[PLACES] = torch.from_numpy(places[plan.received])
        by_source = [np.bincount(owners[plan.received], each[plan.received], group.size()) for each in rows]
        arrived = zip(tensors, plan.dispatch(list(tensors.values()), list(rows)), by_source, strict=True)
        return {name: list(x.split(counts.astype(np.int64).tolist())) for name, x, counts in arrived}


class ImageDataBalance(BaseDataBalance):
    """The three steps for batches with one grid for each item, so that subclasses can use `_data_balance`."""

    @staticmethod
    def _split_batch_data(datas: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
        patches = datas["image_grid_thw"].prod(dim=1)
        return {**datas, "pixel_values": datas["pixel_values"].split(patches.tolist())}, patches[:, None]

    def _all_gather_data_lengths(
        self, data_lengths: Tensor, num_replicas: int, dp_process_group: Any
    ) -> tuple[Any, Tensor]:
        lengths, counts, _ = ragged_all_gather(data_lengths, group=dp_process_group)
        return lengths.split(counts), make_table(np.repeat(np.arange(num_replicas), counts), lengths.numpy(force=True))

    @staticmethod
    def _rank_table_mapping(rank_table: Any, dp_rank: int) -> tuple[list[Tensor], Any]:
        tables = [torch.from_numpy(as_rows(bucket)) for bucket in rank_table]
        return [rows[rows[:, 0] == dp_rank, 1] for rows in tables], tables
