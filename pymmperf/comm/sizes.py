"""The exchange of sizes that comes before a plan, and that carries one rank's fault to all."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from pymmperf.ops.checks import IntArray

_HEADER = 2  # count, error code
_ERRORS = (ValueError, TypeError, IndexError, RuntimeError)


class SizeExchange:
    """Gives every rank every rank's list of integers, in one collective and one wait for the device.

    Lists may differ in length. If one exceeds the capacity, all ranks see that, grow it, and repeat.
    """

    def __init__(self, group: dist.ProcessGroup, capacity: int = 254) -> None:
        self.group = group
        self._capacity = capacity

    def __deepcopy__(self, memo: dict[int, object]) -> "SizeExchange":
        return self  # A process group cannot be copied; copies of a model share it.

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that is balanced across ranks cannot be pickled; save its state_dict() instead")

    def gather(self, describe: Callable[[], npt.ArrayLike], device: torch.device) -> list[IntArray]:
        """Each rank's result of `describe()`. If it raises on any rank, all raise the lowest such rank's error."""
        fault: Exception | None = None
        try:
            values, code = np.asarray(describe(), dtype=np.int64).reshape(-1), 0
        except Exception as error:
            fault = error
            values = np.array(list(str(error).encode()), dtype=np.int64)
            code = next((i for i, kind in enumerate(_ERRORS, 1) if isinstance(error, kind)), len(_ERRORS))

        rows = self._gather_rows(values, code, device)
        if (longest := int(rows[:, 0].max())) > self._capacity:
            self._capacity = 2 * longest
            rows = self._gather_rows(values, code, device)
        lists = [row[_HEADER : _HEADER + row[0]] for row in rows]
        for rank, row in enumerate(rows):
            if row[1]:
                raise _ERRORS[row[1] - 1](
                    f"on rank {rank} of the group: {bytes(lists[rank].tolist()).decode()}"
                ) from fault
        return lists

    def _gather_rows(self, values: IntArray, code: int, device: torch.device) -> IntArray:
        row = np.zeros(_HEADER + self._capacity, dtype=np.int64)
        row[:_HEADER] = len(values), code
        row[_HEADER : _HEADER + len(values)] = values[: self._capacity]
        mine = torch.from_numpy(row).to(device)
        gathered = mine.new_empty(self.group.size() * len(row))
        # torch 2.13 renamed this collective.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, mine, group=self.group)
        return gathered.cpu().numpy().reshape(-1, len(row))
