"""The chunk loop as an accelerator runs it: its products, its memory and its waits."""

import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pymmperf import linear_cross_entropy
from pymmperf.backend.cuda import scale, softmax
from pymmperf.ops.cross_entropy import chunks, components, default_workspace_bytes, head, small, wide_product
from tests.support.loss_reference import exact, loss_and_gradients, problem, relative_error

TOKENS, WIDTH, VOCABULARY = 16_384, 3584, 152_064


def test_accelerators_have_a_larger_default_workspace():
    sizes = [default_workspace_bytes(torch.device(name)) >> 20 for name in ("cpu", "cuda")]
    assert sizes == [256, 2048]


@pytest.mark.parametrize("has_bias", [True, False], ids=["two passes", "one pass"])
def test_the_heads_gradient_is_rounded_only_once(device, has_bias, sixteen_bit_products, monkeypatch):
    monkeypatch.setattr(small, "MAX_VALUES", 0)  # On the CPU, one chunk would not go through the loop.
    if not head.has_wide_product(torch.bfloat16, device):
        pytest.skip("this torch cannot add a 16-bit product into fp32")
    inputs = problem((32,), 8, 301, torch.bfloat16, ignored=0)
    hidden, weight, bias, labels = [x.to(device) for x in inputs]
    truth = exact(*inputs[:2], inputs[2] if has_bias else None, inputs[3])[2]
    inputs = hidden, weight, bias if has_bias else None, labels
    whole, by_token = [
        loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=size)[2].cpu() for size in (None, 3000)
    ]
    assert relative_error(by_token, truth) <= 1.1 * relative_error(whole, truth)
    assert (by_token != whole).float().mean() < 0.05  # With rounded products, a third of the values differ.


def refuse(kind):
    def addmm(*_, **__):
        raise kind

    return addmm


@pytest.mark.parametrize(
    ("addmm", "passes"),
    [
        (lambda total, a, b, out_dtype, beta, out: out.addmm_(a.float(), b.float(), beta=beta), True),
        (lambda total, a, b, out_dtype, beta, out: out.addmm_(a.float(), b.float(), beta=0), False),
        (lambda total, a, b, out_dtype, beta, out: out.copy_(a @ b + (total if beta else 0)), False),
        (refuse(TypeError), False),
        (refuse(RuntimeError), False),
    ],
    ids=["right", "forgets the sum", "rounds", "no out_dtype", "no fp32 addend"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_out_dtype_is_used_only_where_it_works(addmm, passes, dtype, monkeypatch):
    monkeypatch.setattr(torch, "addmm", addmm)
    assert wide_product._passes_trial.__wrapped__(dtype, torch.device("cpu")) == passes


class Ledger(TorchDispatchMode):
    """Counts the products and the bytes that are alive. Its tensors have no data, so reading any raises."""

    def __init__(self, *inputs):
        super().__init__()
        self.products, self.bytes, self.peak = Counter(), 0, 0
        self._known = weakref.WeakSet(x.untyped_storage() for x in inputs)

    def _release(self, size):
        self.bytes -= size

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.products[op.__name__] += 1
        result = options["out"] if op is torch.ops.aten.addmm.dtype_out else op(*arguments, **options or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                weakref.finalize(storage, self._release, storage.nbytes())
                self.bytes += storage.nbytes()
        self.peak = max(self.peak, self.bytes)
        return result


@pytest.mark.parametrize("has_wide_product", [True, False])
@pytest.mark.parametrize("counted", [TOKENS, 4915])
@pytest.mark.parametrize("is_native", [True, False])
def test_a_7b_head_waits_once_and_fits_2_gib(kernels, has_wide_product, counted, is_native, monkeypatch):
    hidden, weight = [torch.empty(rows, WIDTH, dtype=torch.bfloat16, device="meta") for rows in (TOKENS, VOCABULARY)]
    labels, waits, launches = torch.empty(TOKENS, dtype=torch.int64, device="meta"), [], []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: waits.append(len(launches)) or [0, counted])
    monkeypatch.setattr(head, "has_wide_product", lambda *_: has_wide_product)
    monkeypatch.setattr(components, "device_kernels", lambda *_: kernels if is_native else None)
    for module in (scale, softmax):
        monkeypatch.setattr(module, "check_device", lambda *_: None)
    monkeypatch.setattr(scale, "launch", lambda *_, **__: None)
    monkeypatch.setattr(softmax, "launch", lambda kernel, programs, logits, *_, **__: launches.append(len(logits)))
    budget = default_workspace_bytes(torch.device("cuda"))
    settings = chunks.Settings("mean", -100, 0.0, 0.0, 0.0, budget, torch.bfloat16, "native")
    with Ledger(hidden, weight, labels) as ledger:
        chunks.run_chunks(hidden, weight, None, labels, None, None, [True, True, False], settings)

    is_one_chunk = len(launches) == 1
    workspace = ledger.peak - hidden.nbytes - weight.nbytes * (1 if is_one_chunk else 3)
    assert waits == [0] and 512 << 20 < workspace <= 2 << 30
    if is_native and has_wide_product:
        assert launches == ([4096] * 4 if counted == TOKENS else [counted])
        assert ledger.products.total() == 3 * len(launches)
        assert ledger.products["addmm.dtype_out"] == (0 if is_one_chunk else 4)
