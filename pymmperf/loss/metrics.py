"""What trainers log of the logits, from the statistics that the fused loss has anyway."""

from typing import NamedTuple

import torch
from torch import Tensor

from pymmperf.ops.cross_entropy.autograd import Results
from pymmperf.ops.cross_entropy.objective import LOGIT_TOTAL, ROW_MAX, SUM_EXP
from pymmperf.ops.cross_entropy.settings import Settings


class TokenMetrics(NamedTuple):
    """What `return_metrics=True` adds. Nothing in it has a gradient.

    The first four are shaped like the labels, and describe the logits after any soft cap and temperature. A token that
    is ignored or has a weight of 0 does not count: it has `ignore_index` in `top_tokens`, and 0 in the others.

    Example:
        >>> hidden, weight, labels = torch.eye(3), 2 * torch.eye(3), torch.tensor([0, 2, -100])
        >>> _, metrics = pymmperf.linear_cross_entropy(hidden, weight, labels, return_metrics=True)
        >>> metrics.top_tokens, metrics.accuracy
        (tensor([   0,    1, -100]), tensor(0.5000))
    """

    top_tokens: Tensor
    """The likeliest class, as int64."""
    entropy: Tensor
    log_sum_exp: Tensor
    mean_logits: Tensor
    """Over the vocabulary. With both `class_weights` and `label_smoothing`, each is first multiplied by its weight."""
    accuracy: Tensor
    """The share of the tokens that count whose label is the likeliest class, or 0 if none counts."""
    z_loss: Tensor
    """The part of the loss that is due to `z_loss`, weighted and reduced as the loss is."""


def per_token_metrics(results: Results, labels: Tensor) -> list[Tensor]:
    """Return the first four fields of `TokenMetrics`."""
    statistics = results.statistics
    log_sum_exp = statistics[:, ROW_MAX] + statistics[:, SUM_EXP].log()
    fields = results.top_tokens, results.entropy.detach(), log_sum_exp, statistics[:, LOGIT_TOTAL]
    return [field.reshape(labels.shape) for field in fields]


def token_metrics(
    per_token: list[Tensor],
    labels: Tensor,
    settings: Settings,
    token_weights: Tensor | None = None,
    class_weights: Tensor | None = None,
) -> TokenMetrics:
    top_tokens, entropy, log_sum_exp, mean_logits = per_token
    counts = labels.long() != settings.ignore_index
    if token_weights is not None:  # The loss skips a weight that is 0 in its own dtype.
        counts &= token_weights.to(entropy.dtype) != 0
    weights = counts.to(entropy.dtype)
    accuracy = (weights * (top_tokens == labels)).sum() / weights.sum().clamp(min=1)
    if token_weights is not None:
        weights = torch.where(counts, token_weights.detach().to(weights.dtype), 0)
    if class_weights is not None:
        weights = weights * class_weights.detach().to(weights.dtype).take(torch.where(counts, labels.long(), 0))
    z_loss = settings.z_loss * weights * log_sum_exp.square()
    if settings.reduction == "mean":
        z_loss = torch.where(weights.sum() == 0, 0, z_loss / weights.sum())
    z_loss = z_loss if settings.reduction == "none" else z_loss.sum()
    return TokenMetrics(top_tokens, entropy, log_sum_exp, mean_logits, accuracy, z_loss)
