"""The denominator of a loss that spans data-parallel ranks and the micro-batches of a step."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.documents import DUMMY_MARK
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import GroupLike, resolve_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.loss.modes import MODES, LossMode, make_targets
from pymmperf.ops.checks import IntArray, Integers, as_int, check_choice


class Denominator(float):
    """The result of `loss_denominator`. It remembers what it counted, so that another kind of loss can refuse it.

    Example:
        >>> denominator = pymmperf.loss_denominator([torch.ones(2, 3).long()], mode="sample_mean")
        >>> denominator, denominator.mode, denominator.is_packed
        (2.0, 'sample_mean', False)
    """

    mode: LossMode
    is_packed: bool
    has_dummies = False
    """Whether it has left out a padded dummy sample of `balance_samples` on this rank."""


@run_eagerly
def loss_denominator(
    labels: Iterable[Tensor],
    *,
    mode: LossMode,
    dp_group: GroupLike = None,
    cu_seqlens: Iterable[Integers | SequenceSharding | None] | None = None,
    ignore_index: int = -100,
    shifted: bool = False,
) -> Denominator:
    """Count the `denominator` for every `causal_lm_loss` of one optimiser step. All ranks of `dp_group` call this.

    With it, the micro-batches' losses need no further division: their sum, averaged over the ranks, is the step's.

    Args:
        labels: the whole labels [..., tokens] of each micro-batch. Their number may differ between ranks.
        dp_group: None is all ranks. It may include context- and tensor-parallel ranks, which repeat a count.
        cu_seqlens: for packed micro-batches, the bounds of each, or the sharding that has them.
        mode, ignore_index, shifted: as they will be given to the loss.

    Returns:
        The mean over ranks of their summed counts, as a float. It takes one metadata all-gather.

    Raises:
        ValueError: if the ranks differ in `mode`, `ignore_index` or `shifted`. Any rank's error is raised on all.

    Example:
        >>> pymmperf.loss_denominator([torch.tensor([[1, 2, 3]]), torch.tensor([[-100, 4]])], mode="token_mean")
        3.0
    """
    with all_gather_metadata(resolve_group(dp_group, "dp_group"), "dp_group") as metadata:
        check_choice("mode", mode, MODES)
        if isinstance(labels, Tensor):
            raise TypeError("labels must be a list with a tensor for each micro-batch, got a single tensor")
        batches = list(labels)
        given = [None] * len(batches) if cu_seqlens is None else cu_seqlens
        bounds = [each.bounds if isinstance(each, SequenceSharding) else each for each in given]
        if len(bounds) != len(batches):
            raise ValueError(f"cu_seqlens has {len(bounds)} entries, but labels has {len(batches)} micro-batches")
        metadata.same.update(mode=mode, ignore_index=as_int("ignore_index", ignore_index))
        pairs = zip(batches, bounds, strict=True)
        shares = [make_targets(batch, mode, packing, ignore_index, shifted).divisor_share for batch, packing in pairs]
        metadata.info, metadata.sizes = bool(shifted), [encode_shares(mode, shares), len(batches)]
    encoded, counts = np.stack(metadata.all_sizes, axis=1)
    if counts.any():  # A rank without micro-batches cannot know what kind of labels the others have.
        metadata.assert_same("within dp_group, shifted", bool, counts > 0)
    result = Denominator(mean_of_shares(mode, encoded))
    result.mode, result.is_packed = mode, cu_seqlens is not None
    result.has_dummies = any(hasattr(batch, DUMMY_MARK) for batch in batches)
    return result


def encode_shares(mode: str, shares: Sequence[float]) -> int:
    """Return the sum of some micro-batches' `Targets.divisor_share` as one int64, for a metadata all-gather."""
    return int(np.float64(math.fsum(shares)).view(np.int64) if mode == "sqrt_weighted" else sum(shares))


def mean_of_shares(mode: str, encoded: IntArray) -> float:
    """Return the denominator, from every rank's result of `encode_shares`. All ranks get the same bits."""
    total = math.fsum(encoded.view(np.float64)) if mode == "sqrt_weighted" else sum(encoded.tolist())
    return 1.0 if mode == "token_sum" else total / len(encoded)
