"""The denominator of a loss that spans data-parallel ranks and the micro-batches of a step."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.agreement import Claim, agree
from pymmperf.distributed.groups import GroupLike, resolve_group
from pymmperf.loss.modes import MODES, make_targets
from pymmperf.ops.checks import Integers, check_choice

_Result = TypeVar("_Result")


class Denominator(float):
    """Remembers what it counted, so that the loss can refuse one that was made for another."""

    mode: str
    is_packed: bool


@run_eagerly
def loss_denominator(
    labels: Iterable[Tensor],
    *,
    mode: str,
    dp_group: GroupLike = None,
    cu_seqlens: Iterable[Integers | SequenceSharding | None] | None = None,
    ignore_index: int = -100,
    shifted: bool = False,
) -> float:
    """The `denominator` for every `causal_lm_loss` of one optimiser step. All ranks of `dp_group` call this.

    With it, the micro-batches' losses need no further division: their sum, averaged over the ranks, is the step's.

    Args:
        labels: the whole labels of each of this rank's micro-batches. Their number may differ between ranks.
        dp_group: None is all ranks. It may include context- and tensor-parallel ranks, which repeat a count.
        cu_seqlens: for packed micro-batches, the bounds of each, or the sharding that has them.
        mode, ignore_index, shifted: as they will be given to the loss.
    """

    def count() -> tuple[None, list[int | float]]:
        check_choice("mode", mode, MODES)
        if isinstance(labels, Tensor):
            raise TypeError("labels must be a list with a tensor for each micro-batch, got a single tensor")
        batches = list(labels)
        given = [None] * len(batches) if cu_seqlens is None else cu_seqlens
        bounds = [each._bounds if isinstance(each, SequenceSharding) else each for each in given]
        if len(bounds) != len(batches):
            raise ValueError(f"cu_seqlens has {len(bounds)} entries, but labels has {len(batches)} micro-batches")
        return None, [
            make_targets(batch, mode, packing, ignore_index, shifted).divisor_share
            for batch, packing in zip(batches, bounds, strict=True)
        ]

    result = Denominator(mean_denominator(resolve_group(dp_group, "dp_group"), mode, count)[1])
    result.mode, result.is_packed = mode, cu_seqlens is not None
    return result


def mean_denominator(
    group: dist.ProcessGroup, mode: str, describe: Callable[[], tuple[_Result, Sequence[int | float]]]
) -> tuple[_Result, float]:
    """The first result of `describe()`, and the mean over ranks of the sum of its counts. Faults reach all ranks."""
    is_exact = mode != "sqrt_weighted"

    def claim() -> tuple[_Result, Claim]:
        result, counts = describe()
        total = sum(counts) if is_exact else np.float64(math.fsum(counts)).view(np.int64)
        return result, Claim({"mode": mode}, counts=[int(total)])

    result, by_rank = agree(group, "dp_group", claim)
    total = sum(by_rank[:, 0].tolist()) if is_exact else math.fsum(by_rank[:, 0].view(np.float64))
    return result, 1.0 if mode == "token_sum" else total / group.size()
