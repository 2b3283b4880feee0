"""Other implementations of the mean loss from (hidden, weight, labels), where they are installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cross_entropy import eager_loss

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

_FUSED_LINEAR_TRIO = (
    "npu_fused_linear_online_max_sum",
    "npu_fused_cross_entropy_loss_with_max_sum",
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward",
)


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


def _trl(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model := _OnlyAHead(weight))
    return model(hidden[None], shift_labels=labels[None], fused_lm_head=True).loss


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
