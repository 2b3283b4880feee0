"""What only a GPU can show. Without one these are skipped."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import pymmperf
from tests.support.loss_reference import assert_all_close, exact, loss_and_gradients, problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def need_gib(size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size << 30:
        pytest.skip(f"needs {size} GiB of GPU memory")


def count_waits(run):
    run()  # Compiles.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_the_loss_waits_once_and_the_copy_never(device):
    inputs = [x.to(device) for x in problem((200,), 32, 501, torch.bfloat16)]
    assert count_waits(lambda: loss_and_gradients(pymmperf.linear_cross_entropy, *inputs, workspace_bytes=50_000)) == 1
    assert count_waits(lambda: pymmperf.pad_segments(inputs[0], [150, 50], fill=1)) == 0


def test_auto_can_be_captured_in_a_graph_and_native_says_that_it_cannot(device):
    x, lengths, graph = torch.zeros(300, 8, device=device), [1, 2] * 100, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            pymmperf.pad_segments(x, lengths)
        with pymmperf.use_backend("auto"):
            padded = pymmperf.pad_segments(x, lengths)
    x.normal_()
    graph.replay()
    assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(list(x.split(lengths)), batch_first=True))


def test_logits_beyond_2_to_the_31_in_one_chunk(device):
    need_gib(16)
    hidden, weight, _, labels = [x.to(device) for x in problem((14_336,), 64, 151_936, torch.bfloat16, ignored=0)]
    losses = pymmperf.linear_cross_entropy(hidden, weight, labels, reduction="none", workspace_bytes=8 << 30)
    ours = [losses.detach()[-8:], torch.autograd.grad(losses.sum(), hidden)[0][-8:]]
    assert_all_close(ours, exact(hidden[-8:], weight, None, labels[-8:], reduction="none")[:2], 2e-2)


def test_a_copy_of_more_than_2_to_the_31_units(kernels, device):
    need_gib(16)
    x = torch.randint(256, (2**31 + 4099,), dtype=torch.uint8, device=device)
    table = torch.tensor([[1001, 0, len(x) - 1001], [0, len(x) - 1001, 1001]])
    taken = kernels.copy_segments(x, table, 0, 1, [len(x)], 0, 1.0)
    assert torch.equal(taken[:-1001], x[1001:]) and torch.equal(taken[-1001:], x[:1001])


def test_a_7b_head_needs_at_most_2_gib_of_workspace(device):
    need_gib(12)
    hidden, weight = [torch.randn(rows, 3584, dtype=torch.bfloat16, device=device) for rows in (16_384, 152_064)]
    labels = torch.randint(len(weight), (len(hidden),), device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pymmperf.linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels).backward()
    assert torch.cuda.max_memory_allocated() - before - hidden.nbytes - 3 * weight.nbytes <= 2 << 30


def test_under_torch_compile(device):
    def model(loss_function):
        def loss(hidden, weight, labels, bias):
            return loss_function(pymmperf.zigzag_restore(hidden, world_size=1, scale=0.5), weight, labels, bias)

        return loss

    ours = model(lambda x, weight, labels, bias: pymmperf.linear_cross_entropy(x, weight, labels, bias=bias))
    plain = model(lambda x, weight, labels, bias: F.cross_entropy(F.linear(x, weight, bias), labels))
    inputs = [x.to(device) for x in problem((20,), dtype=torch.float64)]
    compiled = torch.compile(ours, fullgraph=True)
    assert_all_close(loss_and_gradients(compiled, *inputs), loss_and_gradients(plain, *inputs), 1e-10)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_device_that_is_not_the_current_one():
    inputs = problem()
    ours = loss_and_gradients(pymmperf.linear_cross_entropy, *[x.to("cuda:1") for x in inputs])
    assert_all_close([x.cpu() for x in ours], exact(*inputs), 1e-5)
    for _ in range(2):  # The second call relaunches the compiled kernel.
        assert pymmperf.pad_segments(torch.arange(3, device="cuda:1"), [1, 2]).tolist() == [[0, 0], [1, 2]]
