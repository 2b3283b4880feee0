"""Other implementations of the mean loss from (hidden, weight, labels), where they are installed."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cross_entropy import eager_loss

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

DISAGREES = "disagrees"
TOLERANCE = 4 * torch.finfo(torch.bfloat16).eps
_ROWS_PER_COMPARISON = 8192
_FUSED_LINEAR_TRIO = (
    "npu_fused_linear_online_max_sum",
    "npu_fused_cross_entropy_loss_with_max_sum",
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
)


def largest_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Relative, in norm. A few rows at a time, since an fp32 copy of the head's gradient takes gigabytes."""
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        parts = zip(*[torch.atleast_1d(x).split(_ROWS_PER_COMPARISON) for x in (ours, theirs)], strict=True)
        squares = [[float(x.square().sum()) for x in (a.float() - b.float(), b.float())] for a, b in parts]
        error, size = torch.tensor(squares, dtype=torch.float64).sum(0).sqrt()
        errors.append(error / size)
    return float(torch.stack(errors).max())


def verdict(step: Callable[[], Sequence[Tensor]] | None, expected: Sequence[Tensor], reference: str) -> str:
    """Say whether a peer runs, and how far its results are from those of `reference`."""
    if step is None:
        return "not installed"
    try:
        error = largest_error(step(), expected)
    except Exception as failure:  # Running out of memory is a result too.
        return f"failed: {type(failure).__name__}: {failure}".splitlines()[0][:200]
    return f"{'agrees' if error <= TOLERANCE else DISAGREES} with {reference}: relative error {error:.2g}"


def losses(device_type: str) -> dict[str, Loss | None]:
    """None stands for a peer that is not installed. They import on first use, where a failure is only a fact."""
    trl = _trl if find_spec("trl") else None
    if device_type == "npu":
        import torch_npu

        has_trio = all(hasattr(torch_npu, name) for name in _FUSED_LINEAR_TRIO)
        return {
            "eager": eager_loss,
            "npu_cross_entropy_loss": _npu_cross_entropy if hasattr(torch_npu, "npu_cross_entropy_loss") else None,
            "npu fused linear": partial(_npu_fused_linear, keeps_softmax=True) if has_trio else None,
            "npu fused linear, low memory": partial(_npu_fused_linear, keeps_softmax=False) if has_trio else None,
            "TRL": trl,
        }
    has_liger, has_cut = find_spec("liger_kernel"), find_spec("cut_cross_entropy")
    return {
        "eager": eager_loss,
        "torch.compile": _compiled(),
        "Liger": _liger if has_liger else None,
        "Liger, fp32 sums": partial(_liger, accum_dtype=torch.float32) if has_liger else None,
        "Cut Cross-Entropy": _cut if has_cut else None,
        "Cut Cross-Entropy, unfiltered": partial(_cut, filter_eps=None) if has_cut else None,
        "quack": _quack if find_spec("quack") else None,
        "TRL": trl,
    }


def _compiled() -> Loss:
    compiled: list[Loss] = []

    def loss(*problem: Tensor) -> Tensor:
        if not compiled:
            compiled.append(torch.compile(eager_loss, dynamic=False))
        return compiled[0](*problem)

    return loss


def _liger(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, labels, **options)


def _cut(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, labels, **options)


def _quack(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(hidden, weight, labels)


class _OnlyAHead(torch.nn.Module):
    """The least that TRL takes for a model. Its base model returns the hidden states that it is given."""

    def __init__(self, weight: Tensor) -> None:
        from transformers import PretrainedConfig

        super().__init__()
        self.config, self.head = PretrainedConfig(), torch.nn.Module()
        self.head.weight, self.head.bias = weight, None

    def base_model(self, hidden: Tensor, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(last_hidden_state=hidden)

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.head


def trl_head(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Any:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model := _OnlyAHead(weight), **options)
    return model(hidden[None], shift_labels=labels[None], fused_lm_head=True)


def _trl(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return trl_head(hidden, weight, labels).loss


def _npu_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    import torch_npu

    return torch_npu.npu_cross_entropy_loss(F.linear(hidden, weight), labels)[0].sum()  # Its mean has shape [1].


class _NpuFusedLinear(torch.autograd.Function):
    """torch_npu's three operators, which have no autograd of their own. Returns each token's loss."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, keeps_softmax: bool) -> Tensor:
        import torch_npu

        # The end of the vocabulary is inclusive.
        row_max, sum_exp, target_logit, is_elsewhere, columns, logits = torch_npu.npu_fused_linear_online_max_sum(
            hidden, weight, labels, 0, len(weight) - 1, return_logits=keeps_softmax
        )
        losses, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
            row_max, sum_exp, target_logit, vocab_parallel_logits=logits if keeps_softmax else None
        )
        ctx.save_for_backward(hidden, weight, is_elsewhere, columns)
        ctx.kept = {"softmax": softmax} if keeps_softmax else {"logits_max": row_max, "sum_exp_logits": sum_exp}
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        import torch_npu

        backward = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward
        return *backward(upstream.contiguous(), *ctx.saved_tensors, **ctx.kept), None, None


def _npu_fused_linear(hidden: Tensor, weight: Tensor, labels: Tensor, keeps_softmax: bool) -> Tensor:
    counts = labels != -100  # The operators have no ignore_index.
    return (_NpuFusedLinear.apply(hidden, weight, labels.clamp(min=0), keeps_softmax) * counts).sum() / counts.sum()
