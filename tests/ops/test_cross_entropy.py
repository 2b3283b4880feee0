import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from pymmperf import linear_cross_entropy, use_backend
from tests.support.helpers import assert_same_error
from tests.support.loss_reference import assert_all_close, exact, loss_and_gradients, plain_loss, problem

OPTIONS = {
    "plain": {},
    "smoothing": {"label_smoothing": 0.1},
    "only smoothing": {"label_smoothing": 1},
    "z-loss": {"z_loss": 0.01},
    "softcap": {"softcap": 3.0},
    "all": {
        "label_smoothing": 0.2,
        "z_loss": 0.05,
        "softcap": 5,
        "token_weights": torch.arange(21.0).view(3, 7) % 4 / 2,
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-6), (torch.float64, 1e-14)], ids=["fp32", "fp64"])
@pytest.mark.parametrize("workspace_bytes", [6000, 2**28, None], ids=["chunks", "whole", "default"])
def test_loss_and_gradients_equal_the_reference(backend, options, reduction, dtype, tolerance, workspace_bytes):
    inputs = problem(dtype=dtype)
    upstream = torch.tensor([0, 1, 2, 0.5]).repeat(6)[:21].view(3, 7) if reduction == "none" else -1.75
    before = [tensor.detach().clone() for tensor in inputs]
    actual = loss_and_gradients(
        linear_cross_entropy, *inputs, upstream, reduction=reduction, workspace_bytes=workspace_bytes, **options
    )
    assert {tensor.dtype for tensor in actual} == {dtype}
    assert_all_close(actual, exact(*inputs, upstream, reduction=reduction, **options), tolerance)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("reduction, workspace_bytes", [("mean", None), ("mean", 6000), ("none", 6000)])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)], ids=["fp32", "bf16"])
def test_a_matrix_as_bias_multiplies_the_last_columns(backend, reduction, workspace_bytes, dtype, tolerance):
    hidden, joined, bias, labels = problem(dtype=dtype)
    options = {"reduction": reduction, "z_loss": 0.01}
    loss, of_hidden, of_joined, _ = exact(hidden, joined, torch.zeros_like(bias), labels, **options)
    actual = loss_and_gradients(
        linear_cross_entropy, hidden, joined[:, :-3], joined[:, -3:], labels, workspace_bytes=workspace_bytes, **options
    )
    assert_all_close(actual, [loss, of_hidden, of_joined[:, :-3], of_joined[:, -3:]], tolerance)
    with pytest.raises(ValueError, match=r"weight has width 13, and bias has shape \[53, 2\]"):
        linear_cross_entropy(hidden, joined[:, :-3], labels, bias=joined[:, -2:])


@pytest.mark.parametrize("tokens", [(), (1,), (2, 3, 4)])
def test_any_leading_shape(loss_path, tokens):
    inputs = problem(tokens, ignored=0)
    actual = loss_and_gradients(linear_cross_entropy, *inputs, reduction="none")
    assert_all_close(actual, exact(*inputs, reduction="none"), 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_chunks_that_span_blocks_of_labels(loss_path, reduction):
    inputs, options = problem((3, 400)), {"reduction": reduction, "token_weights": torch.rand(400, 3).T}
    inputs[3][1] = -100
    actual = loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=60_000, **options)
    assert_all_close(actual, exact(*inputs, **options), 1e-6)


def test_strided_inputs(loss_path):
    hidden, weight, bias, labels = problem((5, 4), width=32, vocabulary=106)
    inputs = hidden.transpose(0, 1)[:, :-1, ::2], weight[::2, ::2], bias[::2], (labels.T[:, 1:] % 53).int()
    actual = loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=6000)
    assert_all_close(actual, exact(*inputs), 1e-6)


@pytest.mark.parametrize("ignore_index", [0, -1, 53])
def test_any_ignore_index(loss_path, ignore_index):
    *operands, labels = problem()
    labels[labels == -100] = ignore_index
    actual = loss_and_gradients(linear_cross_entropy, *operands, labels, ignore_index=ignore_index)
    assert_all_close(actual, exact(*operands, labels, ignore_index=ignore_index), 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens, ignored, weight", [((2, 3), 1, 1.0), ((2, 0), 0, 1.0), ((2, 3), 0, 0.0)])
def test_no_labels_give_zero_loss_and_zero_gradients(loss_path, reduction, dtype, tokens, ignored, weight):
    inputs = problem(tokens, dtype=dtype, ignored=ignored)
    weights = torch.full(tokens, weight)
    results = loss_and_gradients(linear_cross_entropy, *inputs, reduction=reduction, token_weights=weights)
    assert [x.shape for x in results] == [tokens if reduction == "none" else (), *(x.shape for x in inputs[:3])]
    assert not any(x.any() for x in results)


def test_nan_spreads_from_labelled_tokens_only(loss_path):
    hidden, weight, bias, labels = problem((4,), ignored=0)
    hidden.data[2] = torch.nan
    assert all(x.isnan().any() for x in loss_and_gradients(linear_cross_entropy, hidden, weight, bias, labels))
    labels[2] = -100
    assert all(x.isfinite().all() for x in loss_and_gradients(linear_cross_entropy, hidden, weight, bias, labels))


def test_a_bias_of_minus_infinity_masks_words(loss_path):
    hidden, weight, bias, labels = problem((5,), vocabulary=5000, ignored=0)
    bias.data[:4500] = -torch.inf
    inputs = hidden, weight, bias, labels % 500 + 4500
    assert_all_close(loss_and_gradients(linear_cross_entropy, *inputs), exact(*inputs), 1e-6)


def products(function):
    """How many products of 10 labelled tokens by the [53, 16] head `function` makes."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    shapes = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm_")]
    operands = [[shape for shape in event if shape] for event in shapes]
    assert all(sorted({size for shape in event for size in shape}) == [10, 16, 53] for event in operands)
    return len(operands)


@pytest.mark.parametrize(
    "train_hidden, train_weight, reduction, expected",
    [
        (True, True, "mean", 3),
        (True, False, "sum", 2),
        (False, True, "mean", 2),
        (True, True, "none", 4),
        (True, False, "none", 3),
    ],
)
def test_only_labelled_rows_and_requested_gradients_are_computed(
    loss_path, train_hidden, train_weight, reduction, expected
):
    hidden, weight, _, labels = problem((30,), ignored=0)
    labels[10:] = -100
    hidden.requires_grad_(train_hidden), weight.requires_grad_(train_weight)
    assert (
        products(lambda: linear_cross_entropy(hidden, weight, labels, reduction=reduction).sum().backward()) == expected
    )
    assert (hidden.grad is not None, weight.grad is not None) == (train_hidden, train_weight)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert products(lambda: linear_cross_entropy(hidden, weight, labels, reduction=reduction)) == 1


def test_a_second_backward_is_right_and_leaves_the_first_alone(loss_path):
    hidden, weight, bias, labels = problem()
    loss = linear_cross_entropy(hidden, weight, labels, bias=bias)
    first = torch.autograd.grad(loss * 3, (hidden, weight, bias), retain_graph=True)
    second = torch.autograd.grad(loss * 5, (hidden, weight, bias))
    assert_all_close(first, exact(hidden, weight, bias, labels, 3)[1:], 1e-6)
    assert_all_close(second, exact(hidden, weight, bias, labels, 5)[1:], 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_double_backward_raises(loss_path, reduction):
    hidden, weight, _, labels = problem()
    loss = linear_cross_entropy(hidden, weight, labels, reduction=reduction).sum()
    (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
    for operand in (hidden, weight):
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(gradient.square().sum() + operand.sum(), operand, retain_graph=True)


def test_a_tied_weight_gets_both_gradients(loss_path):
    _, weight, _, labels = problem()
    ids = torch.randint(53, labels.shape)
    ours, plain = (
        torch.autograd.grad(f(weight[ids], weight, labels), weight) for f in (linear_cross_entropy, plain_loss)
    )
    torch.testing.assert_close(ours, plain)


def test_micro_batches_of_1_and_9_labels_add_up_to_one_batch(loss_path):
    hidden, weight, _, labels = problem((2, 9), ignored=0)
    labels[0, 1:] = -100
    for part in range(2):
        (linear_cross_entropy(hidden[part], weight, labels[part], reduction="sum") / 10).backward()
    assert_all_close([hidden.grad, weight.grad], exact(hidden, weight, None, labels)[1:], 1e-6)


H, W, LABELS = torch.zeros(2, 3, 4), torch.zeros(5, 4), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    "changes, kind, pattern",
    [
        ({"labels": torch.tensor([[0, 0, 0], [0, 0, 5]])}, IndexError, r"labels\[1, 2\] = 5 .* \[0, 5\)"),
        ({"labels": LABELS - 1}, IndexError, r"labels\[0, 0\] = -1"),
        ({"labels": LABELS + 5, "token_weights": LABELS}, IndexError, r"labels\[0, 0\] = 5"),
        ({"labels": LABELS.byte() + 156}, IndexError, "= 156"),
        ({"labels": LABELS.float()}, TypeError, "labels .*float32"),
        ({"labels": LABELS.T}, ValueError, r"labels has shape \[3, 2\]"),
        ({"labels": [0]}, TypeError, "labels must be a tensor, got list"),
        ({"labels": LABELS.to("meta")}, ValueError, "labels is on meta, but hidden is on cpu"),
        ({"weight": W.T}, ValueError, r"hidden has shape \[2, 3, 4\], but weight has width 5"),
        ({"weight": W[:0]}, ValueError, r"weight .* \[0, 4\]"),
        ({"weight": W.bfloat16()}, TypeError, "weight is torch.bfloat16, but hidden is torch.float32"),
        ({"hidden": H.long()}, TypeError, "hidden .*int64"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias has shape \[4\]"),
        ({"bias": torch.zeros(5).double()}, TypeError, "bias is torch.float64"),
        ({"token_weights": torch.ones(6)}, ValueError, r"token_weights has shape \[6\]"),
        ({"token_weights": torch.ones(2, 3, requires_grad=True)}, ValueError, "token_weights must not require"),
        ({"reduction": "avg"}, ValueError, "reduction .* 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing .* 1.5"),
        ({"z_loss": -1}, ValueError, "z_loss .* -1"),
        ({"softcap": 0}, ValueError, "softcap .* 0"),
        ({"softcap": 1e39}, ValueError, r"softcap .* 1e\+39"),
        ({"ignore_index": None}, TypeError, "ignore_index .* None"),
        ({"workspace_bytes": 16}, ValueError, "workspace_bytes=16 .* one token"),
    ],
)
def test_bad_input(changes, kind, pattern):
    assert_same_error(
        lambda: linear_cross_entropy(**{"hidden": H, "weight": W, "labels": LABELS, **changes}), kind, pattern
    )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_checkpointing(loss_path, use_reentrant):
    """The non-reentrant kind ends its second forward pass by raising through the loss."""
    hidden, weight, bias, labels = problem()

    def loss(hidden, weight, bias):
        return linear_cross_entropy(hidden.sin(), weight, labels, bias=bias)

    checkpoint(loss, hidden, weight, bias, use_reentrant=use_reentrant).backward()
    expected = torch.autograd.grad(plain_loss(hidden.sin(), weight, labels, bias=bias), (hidden, weight, bias))
    assert_all_close([hidden.grad, weight.grad, bias.grad], expected, 2e-6)


@pytest.mark.parametrize("backends", [("native", "python"), ("python", "native")])
def test_checkpointing_may_repeat_the_call_on_the_other_back_end(backends):
    hidden, weight, _, labels = problem()
    with use_backend(backends[0]):
        loss = checkpoint(linear_cross_entropy, hidden, weight, labels, use_reentrant=False)
    with use_backend(backends[1]):
        assert_all_close(torch.autograd.grad(loss, (hidden, weight)), exact(hidden, weight, None, labels)[1:], 1e-6)


def test_a_graph_traced_on_real_tensors_has_gradients(loss_path):
    hidden, weight, _, labels = problem()
    loss = make_fx(lambda *inputs: linear_cross_entropy(*inputs))(hidden, weight, labels)(hidden, weight, labels)
    assert_all_close(torch.autograd.grad(loss, (hidden, weight)), exact(hidden, weight, None, labels)[1:], 1e-6)
