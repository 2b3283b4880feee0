"""What the hot paths ask of an NPU: which operators, how many host syncs, and how much memory."""

import pytest
import torch

import pymmperf
from tests.ascend.record import on_npu, outside_the_ai_core, recorded, syncs
from tests.support.loss_reference import assert_all_close, exact_log_probs, loss_and_gradients, problem


def test_the_record_shows_a_slow_operator_a_sync_and_a_cast():
    integers, halves, factor = on_npu(torch.arange(4), torch.ones(100).bfloat16(), torch.ones(1))
    with recorded() as calls:
        integers.cumsum(0).tolist()
        halves.mul_(factor)
    assert outside_the_ai_core(calls) == {("cumsum", "int64")} and syncs(calls) == 1 and calls[-1].staged_bytes == 800


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("lengths", [[5, 0, 11], [1, 2, 1] * 32], ids=["few runs", "many runs"])
def test_copies_stay_on_the_ai_core_and_never_sync(backend, dtype, lengths):
    (x,) = on_npu(torch.ones(sum(lengths), 3, dtype=dtype, requires_grad=dtype.is_floating_point))
    with recorded() as calls:
        rows = pymmperf.unpad_segments(pymmperf.pad_segments(x, lengths, fill=1), lengths)
        rows = pymmperf.zigzag_restore(rows, world_size=2, scale=0.5 if x.requires_grad else 1)
        rows = pymmperf.take_segments(rows, [0] * len(lengths), lengths)
        if x.requires_grad:
            rows.backward(rows.detach())
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 0


EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0, "reduction": "none"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "all"])
def test_the_loss_stays_on_the_ai_core_and_syncs_once_a_loop(backend, dtype, options):
    hidden, weight, bias, labels, weights = on_npu(*problem((3, 20), 16, 301, dtype), torch.rand(3, 19))

    def step():
        inputs = hidden[:, :-1], weight, bias, labels[:, 1:]
        loss_and_gradients(
            pymmperf.linear_cross_entropy, *inputs, token_weights=weights, workspace_bytes=50_000, **options
        )

    step()  # The first call tries the wide product.
    with recorded() as calls:
        step()
    loops = 2 if options or dtype == torch.float16 else 1
    assert outside_the_ai_core(calls) == set() and syncs(calls) == loops


@pytest.mark.parametrize("workspace_bytes", [12_000, 200_000], ids=["groups", "tiles"])
def test_log_probs_and_metrics_stay_on_the_ai_core_and_sync_once_a_pass(backend, workspace_bytes):
    *on_host, labels = problem((3, 20), 16, 301, torch.bfloat16)
    hidden, weight, _, on_card, upstream, classes = on_npu(*on_host, labels, torch.randn(2, 3, 20), torch.rand(301))
    options = {"temperature": 0.7, "workspace_bytes": workspace_bytes}
    pymmperf.linear_cross_entropy(hidden, weight, on_card)  # The first call tries the wide product.
    with recorded() as calls:
        *values, _ = pymmperf.linear_log_probs(
            hidden, weight, on_card, return_entropy=True, return_metrics=True, **options
        )
        gradients = torch.autograd.grad(values, (hidden, weight), list(upstream))
        pymmperf.linear_cross_entropy(
            hidden, weight, on_card, class_weights=classes, label_smoothing=0.1, return_metrics=True
        )
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 3
    expected = exact_log_probs(*on_host[:2], None, labels, upstream.cpu(), temperature=0.7)
    assert_all_close([x.detach().cpu() for x in (torch.stack(values), *gradients)], expected, 2e-2)


@pytest.mark.parametrize("mode", ["micro_batch_mean", "sample_mean", "token_mean", "sqrt_weighted"])
def test_the_causal_loss_stays_on_the_ai_core_and_syncs_twice(backend, mode):
    hidden, weight, _, labels = on_npu(*problem((3, 20), 16, 301, torch.bfloat16))
    pymmperf.causal_lm_loss(hidden, weight, labels)  # The first call tries the wide product.
    with recorded() as calls:
        pymmperf.causal_lm_loss(hidden, weight, labels, mode=mode, cu_seqlens=[0, 7, 20, 40, 60])[0].backward()
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 2


@pytest.mark.parametrize("tokens", [4, 40], ids=["one chunk", "several"])
def test_the_backward_pass_stays_within_the_budget(backend, tokens):
    budget = 200_000
    hidden, weight, _, labels = on_npu(*problem((tokens,), 64, 2048, torch.bfloat16, ignored=0))
    loss = pymmperf.linear_cross_entropy(hidden, weight, labels, workspace_bytes=budget) / 3
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()  # It includes the gradients, which the forward pass made.
    with recorded() as calls:
        loss.backward()
    staged = max(call.staged_bytes for call in calls)
    assert 0 < torch.npu.max_memory_allocated() - before + staged <= budget < weight.nbytes
