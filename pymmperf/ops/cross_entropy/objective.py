"""The formulas: from rows' softmax statistics to their values, and from output gradients to the kernel's factors.

The statistics' columns are those of csrc/ops/schemas.cpp. Their logits are already divided by the temperature.
"""

import torch
from torch import Tensor

from pymmperf.ops.cross_entropy.settings import Settings

ROW_MAX, SUM_EXP, TARGET_LOGIT, LOGIT_TOTAL, MOMENT = range(5)


def entropy(statistics: Tensor) -> Tensor:
    sum_exp = statistics[..., SUM_EXP]
    return sum_exp.log() - statistics[..., MOMENT] / sum_exp


class Objective:
    """Cross-entropy with its options, and the entropy beside it.

    With `class_weights`, the kernels weigh each logit by its class's in `LOGIT_TOTAL` and in the uniform factor.
    """

    def __init__(self, settings: Settings, vocabulary: int, class_weights: Tensor | None) -> None:
        self._settings, self._vocabulary, self._class_weights = settings, vocabulary, class_weights
        self._mean_class_weight = None if class_weights is None else class_weights.sum() / vocabulary

    def losses(self, statistics: Tensor, labels: Tensor) -> Tensor:
        row_max, sum_exp, target_logit, logit_total = statistics.unbind(1)[:4]
        smoothing, z_loss, log_total = self._settings.label_smoothing, self._settings.z_loss, sum_exp.log()
        # The large terms cancel first, so a confident token keeps the digits of its small loss.
        losses = (row_max - target_logit) + log_total
        if smoothing:
            losses *= 1 - smoothing
        if z_loss:
            losses += z_loss * (row_max + log_total).square()
        losses = self._by_label(losses, labels)
        if smoothing:
            losses += smoothing * ((self._by_mean(row_max) - logit_total / self._vocabulary) + self._by_mean(log_total))
        return losses

    def factors(
        self, statistics: Tensor, labels: Tensor, grad_losses: Tensor, grad_entropy: Tensor | None = None
    ) -> Tensor:
        row_max, sum_exp = statistics[:, ROW_MAX], statistics[:, SUM_EXP]
        smoothing, z_loss = self._settings.label_smoothing, self._settings.z_loss
        if (temperature := self._settings.temperature) != 1:
            grad_losses = grad_losses / temperature
        mass = by_label = self._by_label(grad_losses, labels)
        hit = by_label * (1 - smoothing)
        if smoothing and self._class_weights is not None:
            mass = hit + smoothing * self._by_mean(grad_losses)
        if z_loss:
            mass = mass + by_label * (2 * z_loss) * (row_max + sum_exp.log())
        factors = [row_max, mass / sum_exp, grad_losses * (smoothing / self._vocabulary), hit]
        if grad_entropy is not None:
            # The entropy's derivative by a logit is -p * (d - the mean of d under p), where d = logit - row_max.
            tilt = grad_entropy / (sum_exp * -temperature)
            factors[1] = factors[1] - tilt * (statistics[:, MOMENT] / sum_exp)
            factors.append(tilt)
        return torch.stack(factors, dim=1)

    def _by_label(self, values: Tensor, labels: Tensor) -> Tensor:
        return values if self._class_weights is None else values * self._class_weights.index_select(0, labels)

    def _by_mean(self, values: Tensor) -> Tensor:
        return values if self._mean_class_weight is None else values * self._mean_class_weight
