"""`linear_log_probs`, and the backward pass by tiles that it shares with `low_memory`."""

from itertools import product
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pymmperf import linear_cross_entropy, linear_log_probs
from pymmperf.ops.cross_entropy import head
from tests.support.loss_reference import (
    assert_all_close,
    exact,
    exact_log_probs,
    loss_and_gradients,
    plain_log_probs,
    plain_logits,
    plain_loss,
    problem,
    relative_error,
    stacked,
)

OPTIONS = [{}, {"temperature": 0.7}, {"temperature": 2, "softcap": 3.0, "ignore_index": 5}]
# Several groups of tokens, one group and several tiles, and one tile.
BUDGETS = [8000, 24_000, None]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-6), (torch.float64, 1e-13), (torch.bfloat16, 2e-2)])
def test_values_and_gradients_equal_the_reference(backend, dtype, tolerance):
    for options, budget, has_bias in product(OPTIONS, BUDGETS, (False, True)):
        hidden, weight, bias, labels = problem(vocabulary=301, dtype=dtype)
        labels[labels == -100] = options.get("ignore_index", -100)
        inputs = hidden, weight, bias if has_bias else None, labels, torch.randn(2, 3, 7)
        actual = loss_and_gradients(stacked(linear_log_probs), *inputs, workspace_bytes=budget, **options)
        assert_all_close(actual, exact_log_probs(*inputs, **options), tolerance)


@pytest.mark.parametrize("trained", range(3), ids=["hidden", "weight", "bias"])
@pytest.mark.parametrize("used", range(2), ids=["log-probabilities", "entropy"])
def test_either_result_and_any_operand_alone(backend, trained, used):
    *operands, labels = problem(dtype=torch.bfloat16)
    upstream = torch.zeros(2, 3, 7).index_fill(0, torch.tensor(used), 1)
    expected = exact_log_probs(*operands, labels, upstream)[1 + trained]
    hidden, weight, bias = operands = [x.requires_grad_(index == trained) for index, x in enumerate(operands)]
    linear_log_probs(hidden, weight, labels, bias=bias, return_entropy=True, workspace_bytes=6000)[
        used
    ].sum().backward()
    assert relative_error(operands[trained].grad, expected) < 2e-2


@pytest.mark.parametrize("has_instructions", [False, True], ids=["widened", "16-bit products"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sharpness", [0.01, 1, 12], ids=["flat", "usual", "very peaked"])
def test_as_close_to_fp64_as_plain_torch(backend, monkeypatch, has_instructions, dtype, sharpness):
    monkeypatch.setattr(head, "_cpu_multiplies", lambda _: has_instructions)
    hidden, weight, _, labels = problem((96,), 32, 1500, ignored=0)
    hidden, weight = (
        (hidden * sharpness).detach().to(dtype).requires_grad_(),
        weight.detach().to(dtype).requires_grad_(),
    )
    labels[::2] = (logits := hidden.float() @ weight.float().T).argmax(1)[::2]
    # Some CPUs sum a product of few rows in another order, so a logit made again may differ in its last fp32 bit.
    # That shows only where the logits are large.
    rounding = torch.finfo(torch.float32).eps * logits.abs().max().item() if sharpness > 1 else 1e-7
    inputs = hidden, weight, None, labels, 64 * torch.randn(2, 96)
    expected, plain = exact_log_probs(*inputs), loss_and_gradients(stacked(plain_log_probs), *inputs)
    for budget in (60_000, 400_000):
        ours = loss_and_gradients(stacked(linear_log_probs), *inputs, workspace_bytes=budget)
        for found in zip([*ours[0], *ours[1:]], [*plain[0], *plain[1:]], [*expected[0], *expected[1:]], strict=True):
            assert relative_error(found[0], found[2]) <= 1.5 * relative_error(found[1], found[2]) + rounding


def test_a_confident_label_survives_a_product_that_rounds_otherwise_in_backward(backend):
    hidden, weight = (30 * torch.eye(4)).requires_grad_(), torch.eye(4)
    log_probs, logits = linear_log_probs(hidden, weight, torch.arange(4)), head.Head.logits
    with mock.patch.object(head.Head, "logits", lambda *args: logits(*args).sub_(0.125)):
        log_probs.sum().backward()
    assert hidden.grad.abs().max() < 1e-12


def test_masked_classes_and_no_labels(backend):
    hidden, weight, bias, labels = problem(dtype=torch.float64)
    bias.data[:30], labels[labels < 30] = -torch.inf, -100
    inputs = hidden, weight, bias, labels, torch.randn(2, 3, 7)
    actual = loss_and_gradients(stacked(linear_log_probs), *inputs, workspace_bytes=6000)
    assert_all_close(actual, exact_log_probs(*inputs), 1e-13)
    assert not actual[2][:30].any()
    labels.fill_(-100)
    assert not any(x.any() for x in loss_and_gradients(stacked(linear_log_probs), *inputs))


def test_a_low_rank_bias_under_autocast_and_checkpointing(backend):
    hidden, joined, _, labels = problem()
    upstream = torch.randn(2, 3, 7)
    values, of_hidden, of_joined = exact_log_probs(hidden, joined, None, labels, upstream, temperature=0.5)

    def function(*args, **options):
        with torch.autocast("cpu"):
            return checkpoint(stacked(linear_log_probs), *args, use_reentrant=False, temperature=0.5, **options)

    for budget in BUDGETS:
        inputs = hidden, joined[:, :-3], joined[:, -3:], labels, upstream
        actual = loss_and_gradients(function, *inputs, workspace_bytes=budget)
        assert_all_close(actual, [values, of_hidden, of_joined[:, :-3], of_joined[:, -3:]], 3e-2)


@pytest.mark.parametrize("low_memory", [False, True])
def test_autocast_around_backward_leaves_an_fp32_head_alone(backend, low_memory):
    hidden, joined, _, labels = problem()
    factor = joined.detach()[:, -3:].requires_grad_()
    loss = linear_cross_entropy(hidden, joined[:, :-3], labels, bias=factor, low_memory=low_memory)
    (expected,) = torch.autograd.grad(loss, factor, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, factor)[0], expected)


def test_it_compiles_to_one_graph(backend):
    inputs = *problem(), torch.randn(2, 3, 7)
    compiled = torch.compile(stacked(linear_log_probs), fullgraph=True, backend="aot_eager")
    assert_all_close(loss_and_gradients(compiled, *inputs), exact_log_probs(*inputs), 2e-6)


@pytest.mark.parametrize(
    "dtype, budget, products", [(torch.bfloat16, 200_000, 4), (torch.float32, 50_000, 4), (torch.bfloat16, 50_000, 5)]
)
def test_only_labelled_tokens_are_multiplied_and_only_so_often(dtype, budget, products):
    hidden, weight, _, labels = problem((200,), 32, 300, dtype, ignored=0.7)
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_log_probs(hidden, weight, labels, workspace_bytes=budget).sum().backward()
    first_operand = {"aten::mm": 0, "aten::addmm_": 1}
    shapes = [x.input_shapes[first_operand[x.name] :] for x in profile.events() if x.name in first_operand]
    multiplied = sum(left[0] * left[1] * right[1] for left, right, *_ in shapes)
    assert multiplied == products * (labels != -100).sum() * weight.numel()


@pytest.mark.parametrize("temperature", [0, -1.0, float("inf"), float("nan"), 1e-9])
def test_a_temperature_must_be_positive_and_finite(temperature):
    hidden, weight, _, labels = problem()
    with pytest.raises(ValueError, match=r"temperature must be.*finite"):
        linear_log_probs(hidden, weight, labels, temperature=temperature)


def test_float16_refuses_a_temperature_that_would_overflow_it():
    hidden, weight, labels = torch.full((1, 4), 4.0).half(), torch.eye(4).half() * 4, torch.zeros(1).long()
    with pytest.raises(ValueError, match="float16 logits could overflow"):
        linear_log_probs(hidden, weight, labels, temperature=1e-4)
    assert linear_log_probs(hidden, weight, labels, temperature=0.01).item() == pytest.approx(-1.3863, abs=1e-4)


def test_the_losses_usual_errors():
    hidden, weight, _, labels = problem()
    with pytest.raises(IndexError, match="outside the vocabulary"):
        linear_log_probs(hidden, weight, labels + 53)
    with pytest.raises(ValueError, match=r"class_weights has shape \[52\], but the vocabulary is 53"):
        linear_cross_entropy(hidden, weight, labels, class_weights=torch.ones(52))
    with pytest.raises(ValueError, match="class_weights must not require a gradient"):
        linear_cross_entropy(hidden, weight, labels, class_weights=torch.ones(53, requires_grad=True))
    (gradient,) = torch.autograd.grad(linear_log_probs(hidden, weight, labels).sum(), hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_grid_of_options_with_metrics(backend, reduction):
    """Those of Liger's fused loss, and the two that are ours."""
    grid = {
        "class_weights": [None, torch.arange(53.0).double() % 3],
        "label_smoothing": [0.0, 0.1],
        "z_loss": [0.0, 0.01],
        "softcap": [None, 3.0],
        "ignore_index": [-100, 7],
        "token_weights": [None, torch.arange(21.0).view(3, 7) % 4],
    }
    for turn, values in enumerate(product(*grid.values())):
        options = dict(zip(grid, values, strict=True)) | {"reduction": reduction}
        hidden, weight, bias, labels = problem(dtype=torch.float64)
        bias = bias if turn % 3 else None
        logits = plain_logits(hidden, weight, bias, softcap=options["softcap"]).detach()
        labels[0] = logits[0].argmax(1)
        labels[labels == -100] = options["ignore_index"]
        inputs, found = (hidden, weight, bias, labels, torch.randn(labels.shape if reduction == "none" else ())), []

        def with_metrics(*args, found=found, **options):
            loss, metrics = linear_cross_entropy(*args, return_metrics=True, workspace_bytes=30_000, **options)
            found.append(metrics)
            return loss

        expected = exact(*inputs, **options)
        assert_all_close(loss_and_gradients(linear_cross_entropy, *inputs, **options), expected, 1e-13)
        for low_memory in (False, True):
            assert_all_close(
                loss_and_gradients(with_metrics, *inputs, low_memory=low_memory, **options), expected, 1e-13
            )

        counts = labels != options["ignore_index"]
        counts &= True if options["token_weights"] is None else options["token_weights"] != 0
        is_weighted = options["label_smoothing"] and options["class_weights"] is not None
        without_z = plain_loss(hidden, weight, labels, bias=bias, **options | {"z_loss": 0}).detach()
        metrics = (
            torch.where(counts, logits.argmax(2), options["ignore_index"]),
            torch.distributions.Categorical(logits=logits).entropy() * counts,
            logits.logsumexp(2) * counts,
            (logits * options["class_weights"] if is_weighted else logits).mean(2) * counts,
            (logits.argmax(2) == labels)[counts].double().mean(),
            expected[0] - without_z,
        )
        torch.testing.assert_close([tuple(x) for x in found], [metrics] * 2)
        assert not any(x.requires_grad for x in found[0] + found[1])


@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_a_weight_that_rounds_to_zero_does_not_count_in_the_accuracy(backend, ignore_index):
    labels, weights = torch.tensor([0, 2, 2]), torch.tensor([1, 1e-60, 1], dtype=torch.float64)
    _, metrics = linear_cross_entropy(
        torch.eye(3), 2 * torch.eye(3), labels, token_weights=weights, ignore_index=ignore_index, return_metrics=True
    )
    assert metrics.accuracy == 1 and metrics.top_tokens.tolist() == [0, ignore_index, 2]
