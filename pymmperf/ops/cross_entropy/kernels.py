"""The softmax cross-entropy kernel pair of each back end. csrc/ops/schemas.cpp defines what the two compute."""

import math
from typing import Protocol

import torch
from torch import Tensor

from pymmperf.backend.kernels import Kernels, accumulation_dtype
from pymmperf.ops.cross_entropy.workspace import Workspace

# Smaller probabilities count as 0. They would become denormal numbers, on which CPUs multiply many times slower.
_MIN_PROBABILITY = {torch.float32: 2.0**-80, torch.float64: 2.0**-900}
# Those that are too rare to show in a sample are also too rare to cost time.
_SAMPLE_STEP = 61
# The exp of this is 0, and unlike -inf it can be multiplied by that.
FAR_BELOW = -1000.0


class Softmax(Protocol):
    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int: ...

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[rows, 4], or 5 with the entropy. Afterwards `logits` is only good for passing to `gradient_`."""

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None: ...

    def recomputed_gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        """For logits that `statistics` has not seen. Only here may the factors include the tilt."""


class NativeSoftmax:
    def __init__(self, softcap: float, kernels: Kernels, with_entropy: bool) -> None:
        self._softcap, self.kernels, self._with_entropy = softcap, kernels, with_entropy

    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int:
        return 0

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.kernels.softmax_statistics(logits, labels, self._softcap, self._with_entropy)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        self.kernels.softmax_gradient_(logits, labels, factors, self._softcap)

    recomputed_gradient_ = gradient_


def label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: a valid column, and whether it is the label's, which may be in another vocabulary shard."""
    columns = labels.clamp(0, width - 1)
    return columns[:, None], (columns == labels)[:, None]


class FallbackSoftmax:
    """Plain torch on any device, around the platform's fused softmax. It keeps the probabilities for the gradient.

    Only label smoothing and metrics read the sum of the logits, and only smoothing gives a uniform factor.
    Otherwise they are taken as 0. `column_weights` multiply each logit's part in both.
    """

    def __init__(
        self,
        softcap: float,
        workspace: Workspace,
        has_smoothing: bool = True,
        with_entropy: bool = False,
        with_metrics: bool = False,
        column_weights: Tensor | None = None,
    ) -> None:
        self._softcap, self._workspace, self._has_smoothing = softcap, workspace, has_smoothing
        self._with_entropy, self._column_weights = with_entropy, column_weights
        self._has_total = has_smoothing or with_metrics

    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int:
        wide = accumulation_dtype(dtype)
        return wide.itemsize * ((dtype != wide) + bool(self._softcap) + self._with_entropy)

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        z = self._capped(logits)
        # 16-bit logits are half the bytes, but an NPU would first widen them into a temporary.
        peak, peak_column = (logits if logits.is_cuda and not self._softcap else z).max(1, keepdim=True)
        columns, is_here = label_columns(labels, z.shape[1])
        target_logit = torch.where(is_here, z.gather(1, columns), 0)
        if self._column_weights is not None:
            total = torch.mm(z, self._column_weights[:, None], out=torch.empty_like(target_logit))
        else:
            total = z.sum(1, keepdim=True) if self._has_total else torch.zeros_like(target_logit)
        # A vocabulary shard of -inf gets one finite logit, so that it adds 0 rather than NaN.
        self._row_max = peak.to(z.dtype).clamp(min=torch.finfo(z.dtype).min)
        z.scatter_(1, peak_column, self._row_max)
        if self._with_entropy:
            shifted = torch.sub(z, self._row_max, out=self._workspace.buffer("shifted", z.shape, z.dtype))
        self._probabilities = torch.softmax(z, 1, out=z)
        self._sum_exp = (peak == self._row_max) / z.gather(1, peak_column)
        if z.is_cpu and (z[:, ::_SAMPLE_STEP].amin(1) < _MIN_PROBABILITY[z.dtype]).any():
            torch.threshold_(z, _MIN_PROBABILITY[z.dtype], 0)
        statistics = [self._row_max, self._sum_exp, target_logit, total]
        if self._with_entropy:
            statistics.append(shifted.clamp_(min=FAR_BELOW).mul_(z).sum(1, keepdim=True) * self._sum_exp)
        return torch.cat(statistics, dim=1)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        scale = factors[:, 1:2] * self._sum_exp * (self._row_max - factors[:, :1]).exp()
        self._finish(logits, labels, self._probabilities, scale, factors)

    def recomputed_gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        shift, scale, _, _, *tilt = factors.split(1, dim=1)
        z = self._capped(logits).sub_(shift)
        z.clamp_(math.log(_MIN_PROBABILITY[z.dtype]) - 1 if z.is_cpu else FAR_BELOW, 0)
        if tilt:
            scale = torch.addcmul(scale, z, *tilt, out=self._workspace.buffer("shifted", z.shape, z.dtype))
        z.exp_()
        if z.is_cpu:
            torch.threshold_(z, _MIN_PROBABILITY[z.dtype], 0)
        self._finish(logits, labels, z, scale, factors)

    def _capped(self, logits: Tensor) -> Tensor:
        z = self._workspace.cast("logits", logits, accumulation_dtype(logits.dtype))
        if self._softcap:
            z.div_(self._softcap).tanh_()
            self._slopes = self._workspace.buffer("slopes", z.shape, z.dtype)
            torch.addcmul(z.new_ones(()), z, z, value=-1, out=self._slopes)
            z.mul_(self._softcap)
        return z

    def _finish(self, logits: Tensor, labels: Tensor, gradient: Tensor, scale: Tensor, factors: Tensor) -> None:
        uniform, hit = factors[:, 2:3], factors[:, 3:4]
        if self._column_weights is not None:
            gradient.mul_(scale).addcmul_(uniform, self._column_weights, value=-1)
        elif self._has_smoothing:
            torch.addcmul(-uniform, gradient, scale, out=gradient)
        else:
            gradient.mul_(scale)
        columns, is_here = label_columns(labels, logits.shape[1])
        gradient.scatter_(1, columns, gradient.gather(1, columns) - torch.where(is_here, hit, 0))
        if self._softcap:
            gradient.mul_(self._slopes)
        if gradient.dtype != logits.dtype:
            logits.copy_(gradient)
