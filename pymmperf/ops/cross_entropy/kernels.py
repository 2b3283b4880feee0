"""The softmax cross-entropy kernel pair of each back end. csrc/ops/schemas.cpp defines what the two compute."""

import math
from typing import Protocol

import torch
from torch import Tensor

from pymmperf.backend.kernels import Kernels, accumulation_dtype
from pymmperf.ops.cross_entropy.workspace import Workspace

# Smaller probabilities count as 0. They would become denormal numbers, on which CPUs multiply many times slower.
_LOG_SMALLEST_PROBABILITY = {torch.float32: -80 * math.log(2), torch.float64: -900 * math.log(2)}


class Softmax(Protocol):
    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int: ...

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[rows, 4]. Afterwards `logits` is only good for passing to `gradient_`."""

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None: ...


class NativeSoftmax:
    def __init__(self, softcap: float, kernels: Kernels) -> None:
        self._softcap, self._kernels = softcap, kernels

    def scratch_bytes_per_logit(self, dtype: torch.dtype) -> int:
        return 0

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._kernels.softmax_statistics(logits, labels, self._softcap)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        self._kernels.softmax_gradient_(logits, labels, factors, self._softcap)


def _label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: a valid column, and whether it is the label's, which may be in another vocabulary shard."""
    columns = labels.clamp(0, width - 1)
    return columns[:, None], (columns == labels)[:, None]


class FallbackSoftmax:
    """Plain torch on any device. It works in place, and keeps the exponentials for the gradient."""

    def __init__(self, softcap: float, workspace: Workspace) -> None:
        self._softcap, self._workspace = softcap, workspace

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
        # Finite, so that a vocabulary shard of -inf adds 0 rather than NaN.
        self._row_max = z.amax(1, keepdim=True).clamp_(min=torch.finfo(z.dtype).min)
        columns, is_here = _label_columns(labels, z.shape[1])
        target_logit, total = torch.where(is_here, z.gather(1, columns), 0), z.sum(1, keepdim=True)
        self._exps = torch.threshold_(z.sub_(self._row_max), _LOG_SMALLEST_PROBABILITY[z.dtype], -math.inf).exp_()
        return torch.cat([self._row_max, self._exps.sum(1, keepdim=True), target_logit, total], dim=1)

    def gradient_(self, logits: Tensor, labels: Tensor, factors: Tensor) -> None:
        shift, scale, uniform, hit = factors.split(1, dim=1)
        gradient = torch.addcmul(-uniform, self._exps, scale * (self._row_max - shift).exp(), out=self._exps)
        columns, is_here = _label_columns(labels, logits.shape[1])
        gradient.scatter_add_(1, columns, torch.where(is_here, -hit, 0))
        if self._softcap:
            gradient.mul_(self._slopes)
        if gradient.dtype != logits.dtype:
            logits.copy_(gradient)
