"""`EncoderBalanceComm`: evening out the ranks' rows, and sending results back."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.compat._exchange import TensorsInfo, matched_tensors
from pymmperf.compat.mindspeed import _known_sizes
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.distributed.groups import apart_from_ddp, resolve_group
from pymmperf.distributed.metadata import all_gather_metadata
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
        if transfer is not None and skip:
            return input_tensor, transfer
        if transfer is not None and _moves_nothing(transfer):
            _, target = _checked_plan(transfer, dist.get_world_size(group))
            return input_tensor if nopadding else input_tensor[: target[dist.get_rank(group)]]
        group = apart_from_ddp(resolve_group(group))
        if transfer is not None and not (nopadding or _known_sizes.always_checks()):
            matrix, target = _checked_plan(transfer, group.size())
            # The plan has every size. Only a rank without rows may need the others' dtype and shape.
            if target.all():
                if len(input_tensor) < (rows := target[group.rank()]):
                    raise ValueError(f"input_tensor has {len(input_tensor)} rows, but the plan is for {rows}")
                return _move(_first(input_tensor, rows), target, matrix, group)
        with all_gather_metadata(group) as metadata:
            metadata.same = {"skip": bool(skip), "nopadding": bool(nopadding), "transfer is None": transfer is None}
            if transfer is not None:
                matrix, target = _checked_plan(transfer, group.size())
                metadata.same_data["transfer"] = np.append(matrix, target)
            metadata.info, metadata.sizes = TensorsInfo.of(given := {"input_tensor": input_tensor}), [len(input_tensor)]
        x, counts = matched_tensors(metadata, given)["input_tensor"], np.concatenate(metadata.all_sizes)
        if transfer is None:
            matrix, targets = dist_sort(counts)
            return (input_tensor if skip else _move(x, counts, matrix, group)), [matrix.T, targets]
        kept = counts if nopadding else target
        if (rank := first_true((counts < kept) | (kept < matrix.sum(axis=1)))) is not None:
            raise ValueError(
                f"rank {rank} has {counts[rank]} rows, but the plan is for {target[rank]} and sends "
                f"{matrix[rank].sum()}; it should be the plan that the first call returned, or else pass nopadding=True"
            )
        return _move(_first(x, kept[group.rank()]), kept, matrix, group)


def _first(x: Tensor, rows: int) -> Tensor:
    """The gradient of a slice is a copy, even if the slice is the whole."""
    return x if len(x) == rows else x[:rows]


def _moves_nothing(transfer: Any) -> bool:
    try:
        return not torch.as_tensor(transfer[0]).any()
    except Exception:  # A malformed plan is reported in the metadata all-gather, where the other ranks are waiting.
        return False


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
    """The plan's items are the rows that each rank keeps, followed by those that it gives to each other rank."""
    ranks, (senders, receivers) = np.arange(len(counts)), np.nonzero(matrix)
    owners, is_given = np.append(ranks, senders), np.arange(len(ranks) + len(senders)) >= len(ranks)
    lengths = np.append(counts - matrix.sum(axis=1), matrix[senders, receivers])
    return ExchangePlan(owners, np.append(ranks, receivers), group, [owners, is_given]).dispatch([x], [lengths])[0]
