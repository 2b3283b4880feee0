"""`EncoderBalanceComm`: evening out the ranks' rows, and sending results back."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf.compat._exchange import agree_on_tensors
from pymmperf.distributed import Route
from pymmperf.distributed.groups import apart_from_ddp, resolve_group
from pymmperf.ops.checks import IntArray, first_true
from pymmperf.ops.rank_table import dist_sort


class EncoderBalanceComm:
    @staticmethod
    def apply(
        input_tensor: Tensor, group: Any, transfer: Any = None, nopadding: bool = False, skip: bool = False
    ) -> Any:
        """Without `transfer`: (rows evened out along dim 0, the plan for the way back). With that plan: the rows alone.

        A sender gives away its last rows, and a receiver appends them. On the way back, rows beyond the plan's count
        are padding and are dropped, unless `nopadding`. `skip` moves nothing and gives (input, plan).
        """
        if transfer is not None:
            if skip:
                return input_tensor, transfer
            matrix, target = _checked_plan(transfer, dist.get_world_size(group))
            if not matrix.any():
                return input_tensor if nopadding else input_tensor[: target[dist.get_rank(group)]]
        group = apart_from_ddp(resolve_group(group))
        tensors, by_rank = agree_on_tensors(group, lambda: ({"input_tensor": input_tensor}, [len(input_tensor)]))
        x, counts = tensors["input_tensor"], np.concatenate(by_rank)
        if transfer is None:
            matrix, targets = dist_sort(counts)
            return (input_tensor if skip else _move(x, counts, matrix, group)), [matrix.T, targets]
        kept = counts if nopadding else target
        if (rank := first_true((counts < kept) | (kept < matrix.sum(axis=1)))) is not None:
            raise ValueError(
                f"rank {rank} has {counts[rank]} rows, but the plan is for {target[rank]} and sends "
                f"{matrix[rank].sum()}; it should be the plan that the first call returned, or else pass nopadding=True"
            )
        return _move(x[: kept[group.rank()]], kept, matrix, group)


def _checked_plan(transfer: Any, ranks: int) -> tuple[IntArray, IntArray]:
    matrix, target = (np.asarray(part.cpu() if isinstance(part, Tensor) else part) for part in transfer)
    if matrix.shape != (ranks, ranks) or target.shape != (ranks,):
        raise ValueError(
            f"transfer must be [matrix, counts] for {ranks} ranks, got shapes {matrix.shape} and {target.shape}"
        )
    if any((part < 0).any() or (part % 1).any() for part in (matrix, target)):
        raise ValueError(f"transfer must hold whole numbers of rows, got {matrix.tolist()} and {target.tolist()}")
    return matrix.astype(np.int64), target.astype(np.int64)


def _move(x: Tensor, counts: IntArray, matrix: IntArray, group: dist.ProcessGroup) -> Tensor:
    """A route's items are the rows that each rank keeps, followed by those that it gives to each other rank."""
    ranks, (senders, receivers) = np.arange(len(counts)), np.nonzero(matrix)
    owners, is_given = np.append(ranks, senders), np.arange(len(ranks) + len(senders)) >= len(ranks)
    lengths = np.append(counts - matrix.sum(axis=1), matrix[senders, receivers])
    return Route(owners, np.append(ranks, receivers), group, order=[owners, is_given]).send(x, lengths)
