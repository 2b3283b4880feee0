import sys
from itertools import accumulate

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pymmperf import linear_cross_entropy, linear_log_probs
from pymmperf._utils.peak_memory import PeakMemory
from pymmperf.ops.cross_entropy import head
from tests.support.helpers import run_python
from tests.support.loss_reference import assert_all_close, exact, problem, relative_error

MIB = 2**20


def peak_of_tensors(step):
    """From torch's allocator. The resident set also counts freed memory that the heap has not reused."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def assert_rises_at_most(step, max_bytes):
    """The kernel can add to one reading, by reading back code that it had dropped or by merging pages."""
    step()  # The first call loads code and sets up threads.
    rises = []
    while len(rises) < 4 and (not rises or rises[-1] > max_bytes):
        with PeakMemory() as memory:
            step()
        rises.append(memory.rise)
    assert min(rises) <= max_bytes


@pytest.mark.parametrize("has_instructions", [False, True], ids=["widened", "16-bit products"])
@pytest.mark.parametrize("tokens, width, vocabulary, budget", [(64, 128, 151_936, 8 * MIB), (1500, 256, 2000, 2 * MIB)])
def test_backward_by_tiles_needs_only_the_gradients_and_the_budget(
    backend, monkeypatch, has_instructions, tokens, width, vocabulary, budget
):
    monkeypatch.setattr(head, "_cpu_multiplies", lambda _: has_instructions)
    hidden, weight, _, labels = problem((tokens,), width, vocabulary, torch.bfloat16, ignored=0)

    def step():
        torch.autograd.grad(sum(linear_log_probs(hidden, weight, labels, **options)).sum(), (hidden, weight))

    options = {"return_entropy": True, "workspace_bytes": budget}
    assert peak_of_tensors(step) <= hidden.nbytes + weight.nbytes + budget


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_in_a_new_process():
    """In a heap that earlier tests have left full of holes, the same buffers touch more pages."""
    assert " passed" in run_python("-m", "pytest", "-q", "-m", "resident", "-p", "no:cacheprovider", __file__).stdout


@pytest.mark.resident
@pytest.mark.parametrize(
    "tokens, vocabulary, dtype, options",
    [
        (600, 50_000, torch.float32, {}),
        (600, 50_000, torch.bfloat16, {"softcap": 30.0}),
        (600, 50_000, torch.float16, {"reduction": "none"}),
        (120_000, 500, torch.float32, {}),
    ],
)
def test_the_workspace_stays_within_the_budget(backend, tokens, vocabulary, dtype, options):
    hidden, weight, bias, labels = problem((tokens,), 128, vocabulary, dtype, ignored=0)

    def step():
        linear_cross_entropy(hidden, weight, labels, bias=bias, workspace_bytes=32 * MIB, **options).sum().backward()
        hidden.grad = weight.grad = bias.grad = None

    accumulator = 4 * weight.numel() if dtype.itemsize == 2 else 0
    assert_rises_at_most(step, hidden.nbytes + weight.nbytes + bias.nbytes + accumulator + 32 * MIB)


@pytest.mark.resident
@pytest.mark.parametrize("trained", ["weight", "hidden", "nothing"])
@pytest.mark.parametrize("autocast", [False, True])
def test_no_second_copy_of_the_head_is_made(backend, trained, autocast):
    hidden, weight, _, labels = problem((8,), 256, 100_000)
    hidden.requires_grad_(trained != "weight"), weight.requires_grad_(trained != "hidden")

    def step():
        with torch.set_grad_enabled(trained != "nothing"), torch.autocast("cpu", enabled=autocast):
            loss = linear_cross_entropy(hidden, weight, labels) * 3
        if loss.requires_grad:
            loss.backward()
        hidden.grad = weight.grad = None

    assert_rises_at_most(step, weight.nbytes * (1.4 if trained == "weight" else 0.4))


@pytest.mark.resident
def test_sliced_hidden_states_are_not_copied(backend):
    hidden, weight, _, labels = problem((2, 50_000), 256, 10)
    with torch.no_grad():
        assert_rises_at_most(
            lambda: linear_cross_entropy(hidden[:, :-1], weight, labels[:, 1:], workspace_bytes=32 * MIB), 32 * MIB
        )
    assert hidden.nbytes / 2 > 32 * MIB


@pytest.mark.resident
def test_the_budget_holds_for_millions_of_tokens(backend):
    hidden, weight, _, labels = problem((2, 2**20), 2, 16)
    with torch.no_grad():
        assert_rises_at_most(
            lambda: linear_cross_entropy(hidden[:, 1:], weight, labels[:, 1:], workspace_bytes=8 * MIB), 8 * MIB
        )


def test_checkpointing_frees_the_gradients_made_in_forward(backend):
    hidden, weight, _, labels = problem((6, 2), 256, 50_000, ignored=0)
    parts = list(zip(hidden, labels, strict=True))
    kept = peak_of_tensors(lambda: [linear_cross_entropy(h, weight, y) for h, y in parts])
    freed = peak_of_tensors(
        lambda: [checkpoint(linear_cross_entropy, h, weight, y, use_reentrant=False) for h, y in parts]
    )
    assert weight.nbytes <= freed <= 1.5 * weight.nbytes and kept >= 6 * weight.nbytes


def test_the_last_row_is_right_beyond_2_to_the_31_logits(backend):
    hidden, weight, _, labels = problem((14_135,), 4, 151_936, ignored=0)
    loss = linear_cross_entropy(hidden, weight.detach(), labels, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, hidden)
    expected = exact(hidden[-1:], weight, None, labels[-1:], reduction="sum")[1]
    # The rounding of an fp32 sum of 151,936 terms depends on the matrix library, so plain torch's sets the bound.
    plain = torch.nn.functional.cross_entropy(hidden[-64:] @ weight.T, labels[-64:], reduction="sum")
    of_torch = relative_error(torch.autograd.grad(plain, hidden)[0][-1:], expected)
    assert_all_close([gradient[-1:]], [expected], max(1e-5, 2 * of_torch))
