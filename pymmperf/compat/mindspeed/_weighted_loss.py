"""A loss whose token weights are made on the labels' device, so that they cost no host sync and no metadata."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.context_parallel.documents import shift_rows
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.loss.vocabulary import checked_head
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.cross_entropy.arguments import Options, check_tokens


def next_labels(labels: Tensor, ignore_index: int) -> Tensor:
    """Return each token's next label, in the shape [rows, tokens] of `labels`."""
    check_tensor("labels", labels)
    if labels.dim() != 2:
        raise ValueError(f"labels must be [rows, tokens], got the shape {list(labels.shape)}")
    return shift_rows(labels, ignore_index)


def mean_over(group: dist.ProcessGroup, x: Tensor) -> Tensor:
    return all_gather_equal(x.float(), group).mean(0)


def reciprocal(count: Tensor) -> Tensor:
    """Return 1 / count in fp32, and 0 where there is nothing to count."""
    return torch.where(count == 0, 0, count.float().reciprocal())


def sample_weights(mask: Tensor) -> Tensor:
    """Return [rows, 1], for the mean over the rows of each row's mean."""
    return reciprocal(mask.sum(1, keepdim=True) * len(mask))


def fused_loss(hidden: Tensor, head_weight: Tensor, labels: Tensor, weights: Tensor | None, **options: Any) -> Tensor:
    """Return the sum of weights * cross-entropy, or without `weights` each token's own. They broadcast to `labels`."""
    return _weighted_loss(hidden, head_weight, labels, weights, **options)


def logits_loss(logits: Tensor, labels: Tensor, weights: Tensor | None, **options: Any) -> Tensor:
    """Likewise, from finished logits. `pymmperf run` counts the two kinds apart."""
    return _weighted_loss(logits, None, labels, weights, **options)


@run_eagerly
def _weighted_loss(
    x: Tensor,
    head_weight: Tensor | None,
    labels: Tensor,
    weights: Tensor | None,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
    vocab_group: Any = None,
) -> Tensor:
    reduction = "none" if weights is None else "sum"
    options = Options(reduction, ignore_index, softcap=softcap, workspace_bytes=workspace_bytes)
    with checked_head(x, head_weight, bias, vocab_group, options) as (head, _):
        labels = labels.to(head.hidden.device)
        if weights is not None:
            weights = weights.to(labels.device, accumulation_dtype(head.settings.operand_dtype)).expand(labels.shape)
        check_tokens(head.hidden, labels, weights)
    return head.results(head.hidden, labels, weights).loss
