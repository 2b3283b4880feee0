"""The tensor ops under opcheck, torch.compile and activation checkpointing."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pymmperf
from pymmperf import linear_cross_entropy, pad_segments, take_segments, unpad_segments, zigzag_restore, zigzag_shard
from tests.support.loss_reference import problem
from tests.support.older_torch import IS_2_7

OPS = torch.ops.pymmperf


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # In later releases, fullgraph=True implies it.
    with torch._dynamo.config.patch({"capture_dynamic_output_shape_ops": True} if IS_2_7 else {}):
        yield


def test_opcheck_tables(backend):
    starts, lengths = torch.tensor([2, 0]), torch.tensor([1, 3])
    torch.library.opcheck(OPS.take_table, (starts, lengths, 4, backend))
    torch.library.opcheck(OPS.pad_table, (lengths, 4, None, True, backend))
    torch.library.opcheck(OPS.unpad_table, (lengths, 2, 3, False, backend))


@pytest.mark.parametrize("table", [[[0, 0, 1], [1, 3, 3]], [[0, 0, 3], [1, 3, 3]]], ids=["padding", "overlap"])
def test_opcheck_copy(backend, table):
    x, row_shape = torch.randn(4, 2, requires_grad=True), [2, 3] if table[0][2] == 1 else [6]
    torch.library.opcheck(OPS.copy_segments, (x, torch.tensor(table), 0, 1, row_shape, 1.5, 0.5, False, backend))


@pytest.mark.parametrize(
    "reduction, dtype", [("mean", torch.float32), ("sum", torch.bfloat16), ("none", torch.float16)]
)
def test_opcheck_loss(backend, reduction, dtype):
    by_tiles = reduction == "none"
    settings = reduction, -100, 0.1, 0.01, 5.0, 2**20, dtype, backend, 0.5, by_tiles, *[reduction != "mean"] * 2
    tensors = *problem(dtype=dtype), torch.rand(3, 7), None, None
    torch.library.opcheck(OPS.linear_cross_entropy, (*tensors, [not by_tiles] * 3, *settings))


def pipeline(x, weight, starts, lengths, labels):
    taken = take_segments(x.sin(), starts, lengths)
    padded = pad_segments(taken, lengths, side="left", fill=1.0)
    fixed = pad_segments(unpad_segments(padded.cos(), lengths, side="left"), lengths, length=8)
    shard = zigzag_shard(zigzag_restore(fixed, world_size=2, dim=1, scale=0.5), rank=1, world_size=2, dim=1, scale=3)
    per_token = linear_cross_entropy(shard, weight, labels, reduction="none", softcap=4.0)
    return 2 * linear_cross_entropy(shard, weight, labels, label_smoothing=0.1) + per_token.square().sum()


def pipeline_inputs(starts=(5, 0, 2), lengths=(3, 4, 0), rows=9):
    labels = torch.randint(11, (len(starts), 4)).masked_fill(torch.rand(len(starts), 4) < 0.3, -100)
    x, weight = torch.randn(rows, 6, requires_grad=True), torch.randn(11, 6, requires_grad=True)
    return x, weight, torch.tensor(starts), torch.tensor(lengths), labels


def assert_equals_eager(function, inputs, eager=pipeline):
    actual, expected = ((loss := f(*inputs), *torch.autograd.grad(loss, inputs[:2])) for f in (function, eager))
    torch.testing.assert_close(actual, expected)


def test_inductor_compiles_one_graph_for_changing_lengths(backend):
    compiled = torch.compile(pipeline, fullgraph=True)
    assert_equals_eager(compiled, pipeline_inputs())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equals_eager(compiled, pipeline_inputs((0, 1, 8), (8, 1, 1)))
        assert_equals_eager(compiled, pipeline_inputs((0, 0, 0), (0, 0, 0)))
        with pytest.raises(IndexError, match=r"starts\[2\] = 9"):
            compiled(*pipeline_inputs((0, 1, 9), (8, 1, 1)))


@pytest.mark.parametrize(
    "options", [{"fullgraph": True, "dynamic": True}, {"fullgraph": False}], ids=["dynamic", "breaks"]
)
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_changing_shapes(backend, options):
    compiled = torch.compile(pipeline, backend="aot_eager", **options)
    assert_equals_eager(compiled, pipeline_inputs())
    assert_equals_eager(compiled, pipeline_inputs((1, 2, 3, 4, 5), (1, 2, 3, 4, 5), rows=13))


def test_sizes_that_depend_on_data_reach_zigzag_and_the_loss(backend):
    def chained(x, weight, lengths, labels):
        packed = zigzag_restore(unpad_segments(x, lengths), world_size=2)
        return linear_cross_entropy(packed, weight, labels, token_weights=labels + 1)

    x, weight = torch.randn(2, 6, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    inputs = x, weight, torch.tensor([5, 3]), torch.arange(8)
    assert_equals_eager(torch.compile(chained, fullgraph=True, backend="aot_eager"), inputs, chained)


def test_lists_of_lengths_do_not_recompile_for_every_value(backend):
    compiled, x = torch.compile(pad_segments, fullgraph=True, backend="aot_eager"), torch.randn(30, 2)
    for first in range(2, 14):
        assert torch.equal(compiled(x, [first, 30 - first]), pad_segments(x, [first, 30 - first]))


def test_forward_mode_is_refused_rather_than_dropped(backend):
    hidden, weight, _, labels = problem((4,))
    for function in (lambda x: take_segments(x, [1], [2]), lambda x: linear_cross_entropy(x, weight, labels)):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"forward.mode"):
            function(forward_ad.make_dual(hidden.detach(), torch.ones_like(hidden)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    inputs = pipeline_inputs()
    checkpoint(pipeline, *inputs, use_reentrant=reentrant).backward()
    torch.testing.assert_close((inputs[0].grad, inputs[1].grad), torch.autograd.grad(pipeline(*inputs), inputs[:2]))


def test_compiled_checkpointing(backend):
    compiled = torch.compile(
        lambda *a: checkpoint(pipeline, *a, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_equals_eager(compiled, pipeline_inputs())


def native_kernels_run_by(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, {event.name for event in profile.events() if event.name.startswith("pymmperf_native::")}


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_uses_the_back_end_of_its_forward(compiled):
    function = torch.compile(pipeline, fullgraph=True, backend="aot_eager") if compiled else pipeline
    copy = "pymmperf_native::copy_segments"
    for forward, backward in (("native", "python"), ("python", "native")):
        with pymmperf.use_backend(forward):
            loss, in_forward = native_kernels_run_by(lambda: function(*pipeline_inputs()))
        with pymmperf.use_backend(backward):
            _, in_backward = native_kernels_run_by(loss.backward)
        if forward == "native":
            assert {copy, "pymmperf_native::small_loss"} <= in_forward
            assert {copy, "pymmperf_native::softmax_gradient_"} <= in_backward
        else:
            assert not in_forward | in_backward
