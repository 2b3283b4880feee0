"""The bytes that the fallback loss reads and writes outside its matrix products, beside plain torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pymmperf.ops.cross_entropy import chunks, head
from pymmperf.ops.cross_entropy.kernels import FallbackSoftmax
from pymmperf.ops.cross_entropy.workspace import Workspace
from tests.support.loss_reference import problem

TOKENS, VOCABULARY = 512, 4000
FREE = {"mm", "addmm", "addmm_", "empty", "new_empty"}
# These touch only a few values of their first operand.
SPARSE = {"gather", "scatter_", "take", "index_select", "index_copy_", "nll_loss_forward", "nll_loss_backward"}


class Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result, name = op(*arguments, **options or {}), op.overloadpacket.__name__
        if not op.is_view and name not in FREE:
            inputs = arguments[2:] if name == "nll_loss_backward" else arguments[name in SPARSE or name == "copy_" :]
            outputs = arguments[-1] if name in ("scatter_", "index_copy_") else result
            self.bytes += sum(x.nbytes for x in tree_leaves((inputs, outputs)) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize(("dtype", "of_eager"), [(torch.float32, 24), (torch.bfloat16, 36)], ids=str)
@pytest.mark.parametrize("workspace_bytes", [4 << 20, 1 << 30], ids=["chunks", "whole"])
def test_the_fallback_moves_no_more_bytes_than_eager(dtype, of_eager, workspace_bytes, monkeypatch):
    monkeypatch.setattr(head, "_cpu_multiplies", lambda _: True)
    hidden, weight, _, labels = problem((TOKENS,), 8, VOCABULARY, dtype, ignored=0)
    settings = chunks.Settings("mean", -100, 0.0, 0.0, 0.0, workspace_bytes, dtype, "python")
    with Traffic() as ours, torch.no_grad():
        chunks.run_chunks(hidden, weight, None, labels, None, None, [True, True, False], settings)
    with Traffic() as eager:
        torch.autograd.grad(F.cross_entropy(F.linear(hidden, weight).float(), labels), (hidden, weight))
    assert round(eager.bytes / (TOKENS * VOCABULARY)) == of_eager and ours.bytes <= eager.bytes


def test_peaked_logits_leave_no_denormal_numbers_for_the_products():
    logits, labels = 25 * torch.randn(4, 1000), torch.arange(4)
    softmax = FallbackSoftmax(0.0, Workspace(logits.device, huge_pages=False), has_smoothing=False)
    row_max, sum_exp, _, _ = softmax.statistics(logits, labels).unbind(1)
    softmax.gradient_(logits, labels, torch.stack([row_max, 1e-4 / sum_exp, 0 * row_max, 1e-4 + 0 * row_max], 1))
    assert logits[logits != 0].abs().min() >= torch.finfo(torch.float32).tiny
