"""The softmax cross-entropy kernel pair of each back end. csrc/ops/schemas.cpp defines what the two compute."""

from typing import Protocol

import torch
from torch import Tensor

from pymmperf.backend.kernels import Kernels, accumulation_dtype
from pymmperf.ops.cross_entropy.workspace import Workspace

# Smaller probabilities count as 0. They would become denormal numbers, on which CPUs multiply many times slower.
_MIN_PROBABILITY = {torch.float32: 2.0**-80, torch.float64: 2.0**-900}
# Those that are too rare to show in a sample are also too rare to cost time.
_SAMPLE_STEP = 61


class Softmax(Protocol):
    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int: ...

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[rows, 4]. Afterwards `logits` is only good for passing to `gradient_`."""

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None: ...


class NativeSoftmax:
    def __init__(self, softcap: float, kernels: Kernels) -> None:
        self._softcap, self.kernels = softcap, kernels

    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int:
        return 0

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.kernels.softmax_statistics(logits, labels, self._softcap)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        self.kernels.softmax_gradient_(logits, labels, factors, self._softcap)


def _label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: a valid column, and whether it is the label's, which may be in another vocabulary shard."""
    columns = labels.clamp(0, width - 1)
    return columns[:, None], (columns == labels)[:, None]


class FallbackSoftmax:
    """Plain torch on any device, around the platform's fused softmax. It keeps the probabilities for the gradient.

    Only label smoothing reads the sum of the logits, or gives a uniform factor. Without it, both are taken as 0.
    """

    def __init__(self, softcap: float, workspace: Workspace, has_smoothing: bool = True) -> None:
        self._softcap, self._workspace, self._has_smoothing = softcap, workspace, has_smoothing

    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int:
        wide = accumulation_dtype(dtype)
        return wide.itemsize * ((dtype != wide) + bool(self._softcap))

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        z = self._workspace.cast("logits", logits, accumulation_dtype(logits.dtype))
        if self._softcap:
            z.div_(self._softcap).tanh_()
            self._slopes = self._workspace.buffer("slopes", z.shape, z.dtype)
            torch.addcmul(z.new_ones(()), z, z, value=-1, out=self._slopes)
            z.mul_(self._softcap)
        # 16-bit logits are half the bytes, but an NPU would first widen them into a temporary.
        peak, peak_column = (logits if logits.is_cuda and not self._softcap else z).max(1, keepdim=True)
        columns, is_here = _label_columns(labels, z.shape[1])
        target_logit = torch.where(is_here, z.gather(1, columns), 0)
        total = z.sum(1, keepdim=True) if self._has_smoothing else torch.zeros_like(target_logit)
        # A vocabulary shard of -inf gets one finite logit, so that it adds 0 rather than NaN.
        self._row_max = peak.to(z.dtype).clamp(min=torch.finfo(z.dtype).min)
        z.scatter_(1, peak_column, self._row_max)
        self._probabilities = torch.softmax(z, 1, out=z)
        self._sum_exp = (peak == self._row_max) / z.gather(1, peak_column)
        if z.is_cpu and (z[:, ::_SAMPLE_STEP].amin(1) < _MIN_PROBABILITY[z.dtype]).any():
            torch.threshold_(z, _MIN_PROBABILITY[z.dtype], 0)
        return torch.cat([self._row_max, self._sum_exp, target_logit, total], dim=1)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        shift, scale, uniform, hit = factors.split(1, dim=1)
        gradient, scale = self._probabilities, scale * self._sum_exp * (self._row_max - shift).exp()
        if self._has_smoothing:
            torch.addcmul(-uniform, gradient, scale, out=gradient)
        else:
            gradient.mul_(scale)
        columns, is_here = _label_columns(labels, logits.shape[1])
        gradient.scatter_(1, columns, gradient.gather(1, columns) - torch.where(is_here, hit, 0))
        if self._softcap:
            gradient.mul_(self._slopes)
        if gradient.dtype != logits.dtype:
            logits.copy_(gradient)
