"""Evening out the head's work, for ranks that have very different numbers of labels."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.distributed.exchange import ExchangePlan
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table import plan_tokens


class HeadPlan:
    """Labelled tokens go to other ranks, and their losses come back to be weighted and summed by their owners."""

    extra_columns = 0
    """Those that adapters add to the hidden states."""
    result_shape: tuple[int, ...] = ()
    """That of each token's result, if it is more than the loss."""

    def __init__(self, counts: IntArray, group: dist.ProcessGroup) -> None:
        """`counts` is [ranks], the labels of each."""
        plan = plan_tokens(counts, np.arange(len(counts)), len(counts), linear=1, quadratic=0)
        self._lengths, self.exchange = plan.stops - plan.starts, ExchangePlan(plan.documents, plan.ranks, group)
        self.labels_moved = int(self._lengths[plan.documents != plan.ranks].sum())

    @staticmethod
    def pays(counts: IntArray, is_trained: bool) -> bool:
        """Losses by token take one more matrix product than a sum, whose gradients are made in the forward pass."""
        products = 3 if is_trained else 2
        return bool(1.1 * (products + 1) * np.ceil(counts.mean()) < products * counts.max())

    def losses(self, compute: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
        """From this rank's labelled [tokens, H] and [tokens] to their losses. It makes two all-to-alls."""
        hidden, labels = self.exchange.dispatch([hidden, labels], [self._lengths] * 2)
        return self.exchange.combine([compute(hidden, labels)], [self._lengths])[0]

    def join_after_error(self, like: Tensor) -> None:
        """Send NaN in the exchanges that are left. `like` is [0, H], in the dtype of `hidden`."""
        owned, received = (int(self._lengths[items].sum()) for items in (self.exchange.owned, self.exchange.received))
        if self.exchange.started < 1:
            hidden = like.new_full((owned, like.shape[1] + self.extra_columns), torch.nan)
            self.exchange.dispatch([hidden, like.new_zeros(owned, dtype=torch.int64)], [self._lengths] * 2)
        if self.exchange.started < 2:
            losses = like.new_full((received, *self.result_shape), torch.nan, dtype=accumulation_dtype(like.dtype))
            self.exchange.combine([losses], [self._lengths])
