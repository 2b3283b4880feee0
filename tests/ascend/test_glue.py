"""The shipped glue and kernels under the real torch_npu: its dispatcher, allocator, streams and task queue."""

import ctypes
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from sitecustomize import BuiltInOperators, host_view
from torch.nn.utils.rnn import pad_sequence

import pymmperf
from pymmperf.backend import ascend, library
from pymmperf.backend.ascend import build
from pymmperf.distributed import groups
from tests.support.helpers import assert_same_bits
from tests.support.loss_reference import assert_all_close, exact, loss_and_gradients, problem

native = torch.ops.pymmperf_native
runtime = ctypes.CDLL("libascendcl.so")


@pytest.fixture(autouse=True)
def loaded(seeded_and_native):
    assert pymmperf.active_backend("npu") == "native"


def on_npu(*tensors):
    return [tensor.detach().npu().requires_grad_(tensor.requires_grad) for tensor in tensors]


def last_stream():
    """Of the last launch that reached the model."""
    torch.npu.synchronize()
    target = build.target(build.soc_to_build_for())
    kernels = ctypes.CDLL(library.find(target).with_name(target.files[1]))
    kernels.model_last_stream.restype = ctypes.c_void_p
    return kernels.model_last_stream()


MANY = [3, 0, 1, 2] * 12  # More runs than travel in the kernel's arguments.
COPIES = {
    "take": (lambda x: pymmperf.take_segments(x, [40, 1], [9, 5]), lambda x: torch.cat([x[40:49], x[1:6]])),
    "overlapping": (lambda x: pymmperf.take_segments(x, [0, 2], [4, 4]), lambda x: torch.cat([x[:4], x[2:6]])),
    "pad": (
        lambda x: pymmperf.pad_segments(x, MANY, fill=-2),
        lambda x: pad_sequence(list(x.split(MANY)), batch_first=True, padding_value=-2),
    ),
    "unpad": (
        lambda x: pymmperf.unpad_segments(x.view(2, 36, 8, 3), [5, 30]),
        lambda x: torch.cat([x[:5], x[36:66]]),
    ),
    "shard": (
        lambda x: pymmperf.zigzag_shard(x, rank=0, world_size=2, dim=1, scale=0.3),
        lambda x: torch.cat([x[:, :2], x[:, 6:]], 1) * 0.3,
    ),
    "restore of a transposed tensor": (
        lambda x: pymmperf.zigzag_restore(x.transpose(0, 1), world_size=2),
        lambda x: x.transpose(0, 1)[[0, 1, 4, 5, 6, 7, 2, 3]],
    ),
    "take from a slice": (
        lambda x: pymmperf.take_segments(x[1::2, :5], [3], [2], dim=1),
        lambda x: x[1::2, 3:5],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", COPIES)
def test_copies_and_their_gradients(name, dtype):
    ours, plain = COPIES[name]
    x = torch.randn(72, 8, 3).to(dtype).requires_grad_()
    expected = plain(x)
    upstream = torch.randn_like(expected)
    (moved,) = on_npu(x)
    result = ours(moved)
    assert result.device.type == "npu"
    assert_same_bits(result.cpu(), expected)
    (gradient,) = torch.autograd.grad(result, moved, upstream.npu())
    assert torch.equal(gradient.cpu(), torch.autograd.grad(expected, x, upstream)[0])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(torch.bool, True), (torch.int16, -3), (torch.int64, -100), (torch.complex64, 1 - 2j), (torch.float32, -0.0)],
)
def test_fills_of_every_width(dtype, fill):
    x, expected = torch.ones(3, dtype=dtype), torch.full((2, 5), fill, dtype=dtype)
    expected[0, 4:], expected[1, 3:] = 1, 1
    assert_same_bits(pymmperf.pad_segments(x.npu(), [1, 2], length=5, side="left", fill=fill).cpu(), expected)
    assert_same_bits(pymmperf.pad_segments(x[:0].npu(), [0], length=1, fill=fill).cpu(), expected[:1, :1])
    assert pymmperf.take_segments(x.npu(), [], []).shape == (0,)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "softcap": 3.0}, {"reduction": "sum", "label_smoothing": 0.1, "z_loss": 0.01}]
)
def test_the_loss_and_its_gradients(dtype, tolerance, options):
    inputs = problem(vocabulary=1031, dtype=dtype)
    found = loss_and_gradients(pymmperf.linear_cross_entropy, *on_npu(*inputs), workspace_bytes=60_000, **options)
    assert all(tensor.device.type == "npu" for tensor in found)
    assert_all_close([tensor.cpu() for tensor in found], exact(*inputs, **options), tolerance)


def test_the_loss_of_a_slice_on_both_back_ends(backend):
    hidden, weight, bias, labels = problem()
    moved = on_npu(hidden, weight, bias, labels)
    found = loss_and_gradients(pymmperf.linear_cross_entropy, moved[0][:, :-1], *moved[1:3], moved[3][:, 1:], softcap=9)
    expected = exact(hidden[:, :-1], weight, bias, labels[:, 1:], softcap=9)
    assert_all_close([tensor.cpu() for tensor in found], expected, 2e-6)


def test_copies_on_both_back_ends(backend):
    x = torch.randn(72, 8, 3)
    for ours, plain in COPIES.values():
        assert torch.equal(ours(x.npu()).cpu(), plain(x))


def test_the_chunk_loop_never_asks_for_a_value():
    """Such operators are the ones that make the host wait."""
    names, on_host = [], BuiltInOperators._on_host

    def recorded(operator, args, kwargs, device, tensors):
        has_mask = operator.overloadpacket.__name__ == "index" and any(t.dtype == torch.bool for t in tensors)
        waits = has_mask or device.type == "cpu" or torch.Tag.data_dependent_output in operator.tags
        names.append("wait" if waits or "nonzero" in str(operator) else operator.overloadpacket.__name__)
        return on_host(operator, args, kwargs, device, tensors)

    inputs = on_npu(*problem(tokens=(600,), vocabulary=1031))
    with mock.patch.object(BuiltInOperators, "_on_host", staticmethod(recorded)):
        loss_and_gradients(pymmperf.linear_cross_entropy, *inputs, workspace_bytes=200_000)
    first_product = names.index("addmm")
    assert names.count("addmm") > 5 and "wait" in names[:first_product] and "wait" not in names[first_product:]


@contextmanager
def queue_held():
    """A wait for the queue inside the block would last until the timer lets it go, which the block reports."""
    timer = threading.Timer(20, runtime.mock_hold_copies, [False])
    runtime.mock_hold_copies(True)
    timer.start()
    try:
        yield
        assert timer.is_alive(), "the host waited for the task queue"
    finally:
        timer.cancel()
        runtime.mock_hold_copies(False)


def test_kernels_run_after_a_queued_producer_and_the_host_does_not_wait():
    values, labels = torch.randn(72, 40).pin_memory(), torch.zeros(72, dtype=torch.int64).npu()
    factors = torch.tensor([[0.0, 1, 0, 0]] * 72).npu()
    x = torch.zeros(72, 40).npu()
    with queue_held():
        x.copy_(values, non_blocking=True)
        few, many = pymmperf.take_segments(x, [5], [9]), pymmperf.pad_segments(x, MANY, length=4)
        statistics = native.softmax_statistics(x, labels, 0.0)
        native.softmax_gradient_(x, labels, factors, 0.0)
        time.sleep(0.2)
        assert not host_view(x).any()  # What a kernel that overtook the queue would read, or change.
    assert torch.equal(few.cpu(), values[5:14]) and torch.equal(many.cpu()[0, :3], values[:3])
    assert torch.equal(statistics.cpu()[:, 0], values.amax(1))
    torch.testing.assert_close(x.cpu(), values.clamp(max=0).exp())


def test_kernels_go_to_the_current_stream_of_the_tensors_device():
    x, side = torch.randn(4, 8).npu(), torch.npu.Stream()
    with torch.npu.stream(side):
        pymmperf.take_segments(x, [1], [2])
    assert last_stream() == side.npu_stream != torch.npu.current_stream().npu_stream

    other, labels = x.to("npu:1"), torch.zeros(4, dtype=torch.int64, device="npu:1")
    for call in (lambda: pymmperf.take_segments(other, [1], [2]), lambda: native.softmax_statistics(other, labels, 0)):
        pymmperf.take_segments(x, [1], [2])
        assert runtime.mock_device_of(ctypes.c_void_p(last_stream())) == 0
        assert call().device == other.device and torch.npu.current_device() == 0
        torch.npu.synchronize(1)
        assert runtime.mock_device_of(ctypes.c_void_p(last_stream())) == 1


def test_bad_arguments_are_refused_before_a_launch():
    x, table, labels = torch.zeros(4, 8).npu(), torch.tensor([[2, 0, 3]]), torch.zeros(4, dtype=torch.int64)
    with pytest.raises(IndexError, match="run 0 reads 3 rows from row 2 of 4"):
        native.copy_segments(x, table, 0, [3], 0, 1.0)
    with pytest.raises(ValueError, match="table must be on the CPU"):
        native.copy_segments(x, table.npu(), 0, [3], 0, 1.0)
    with pytest.raises(ValueError, match="target must be on npu:0, got cpu"):
        native.copy_segments_into(x, table[:0], 0, torch.zeros(3, 8), 0, 1.0)
    with pytest.raises(ValueError, match="labels must be on npu:0, got cpu"):
        native.softmax_statistics(x, labels, 0.0)
    with pytest.raises(TypeError, match="expected fp32, bf16 or fp16, got Int"):
        native.softmax_statistics(x.int(), labels.npu(), 0.0)
    with pytest.raises(ValueError, match=r"factors must be a contiguous \[4, 4 or 5\]"):
        native.softmax_gradient_(x, labels.npu(), x, 0.0)


def test_an_fp64_loss_is_refused_with_the_cause(backend):
    with pytest.raises(TypeError, match="an NPU has no fp64 matrix product"):
        loss_and_gradients(pymmperf.linear_cross_entropy, *on_npu(*problem(dtype=torch.float64)))


@pytest.mark.parametrize(("version", "is_wide"), [("9.0.0", False), ("9.1.0", True), ("10.0.RC1", True)])
def test_chunks_are_summed_without_rounding_from_cann_9_1(version, is_wide, monkeypatch):
    monkeypatch.setattr(ascend.toolkit, "find_cann", lambda _: ascend.toolkit.Cann(None, version))
    monkeypatch.setattr(ascend, "has_wide_product", ascend.has_wide_product.__wrapped__)
    inputs = on_npu(*problem((32,), 8, 301, torch.bfloat16, ignored=0))
    whole, in_chunks = [
        loss_and_gradients(pymmperf.linear_cross_entropy, *inputs, workspace_bytes=size)[2].cpu()
        for size in (None, 20_000)
    ]
    assert ((whole != in_chunks).float().mean() < 0.05) == is_wide


def test_no_uploaded_table_is_captured_in_a_graph(monkeypatch):
    x = torch.randn(144, 2)
    moved = x.npu()
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    assert torch.equal(pymmperf.take_segments(moved, [1], [2]).cpu(), x[1:3])
    with pytest.raises(RuntimeError, match="96 runs cannot be captured"):
        pymmperf.pad_segments(moved, MANY * 2)
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    with pymmperf.use_backend("auto"):
        padded = pymmperf.pad_segments(moved, MANY * 2)
    assert torch.equal(padded.cpu(), pad_sequence(list(x.split(MANY * 2)), batch_first=True))


def test_a_group_for_metadata_gets_small_buffers_unless_a_full_one_exists(monkeypatch):
    made = mock.Mock(side_effect=lambda *_, pg_options, **__: pg_options and pg_options.hccl_config)
    monkeypatch.setattr(groups, "dist", mock.Mock(new_group=made, get_rank=lambda: 0))
    requests = [((0, 1), "hccl", None)] * 2
    assert groups._create(requests, metadata_only=True) == {"hccl_buffer_size": 4}
    assert groups._create(requests) is None and groups._create(requests, metadata_only=True) is None
    assert made.call_count == 2


def test_fp64_arithmetic_is_left_to_the_fallback():
    x = torch.arange(4.0, dtype=torch.float64).npu()
    assert pymmperf.take_segments(x, [1], [2]).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="npu kernels do not compute in fp64"):
        pymmperf.zigzag_restore(x, world_size=1, scale=2)
