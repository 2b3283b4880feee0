"""The Triton softmax pair against its definition in fp64, and the whole loss against plain torch in fp64."""

import re
from unittest import mock

import pytest
import torch

from pymmperf import causal_lm_loss, linear_cross_entropy, linear_log_probs
from pymmperf.backend.cuda import softmax
from pymmperf.backend.kernels import OPS
from pymmperf.cli.selftest import child
from pymmperf.cli.selftest.device_under_test import DeviceUnderTest
from tests.support.loss_reference import (
    assert_all_close,
    exact,
    exact_log_probs,
    loss_and_gradients,
    plain_log_probs,
    plain_loss,
    problem,
    relative_error,
    stacked,
)

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
EVERY_OPTION = {"softcap": 4.0, "z_loss": 0.01, "label_smoothing": 0.1}


def by_definition(logits, labels, factors, softcap):
    logits, (shift, scale, uniform, hit) = logits.double().requires_grad_(), factors.double().T[:, :, None]
    z = softcap * (logits / softcap).tanh() if softcap else logits
    is_label, largest = torch.arange(z.shape[1]) == labels[:, None], z.amax(1)
    statistics = torch.stack([largest, (z - largest[:, None]).exp().sum(1), (z * is_label).sum(1), z.sum(1)], dim=1)
    (gradient,) = torch.autograd.grad(z, logits, scale * (z - shift).clamp(max=0).exp() - uniform - hit * is_label)
    return statistics.detach(), gradient


def assert_as_defined(kernels, device, stored, view, labels, softcap):
    wide = torch.promote_types(stored.dtype, torch.float32)
    factors = torch.rand(len(labels), 4, dtype=wide) + torch.tensor([8, 0.5, 0, 1])
    statistics, gradient = by_definition(view(stored), labels, factors, softcap)
    on_device, error = stored.to(device, copy=True), 30 * torch.finfo(wide).eps

    actual = kernels.softmax_statistics(view(on_device), labels.to(device), softcap).cpu()
    assert actual.dtype == wide
    torch.testing.assert_close(actual[:, :3].double(), statistics[:, :3], rtol=error, atol=0)
    assert ((actual[:, 3] - statistics[:, 3]).abs() <= error * view(stored).double().abs().sum(1)).all()

    kernels.softmax_gradient_(view(on_device), labels.to(device), factors.to(device), softcap)
    expected = stored.to(torch.float64, copy=True)
    view(expected).copy_(gradient)
    rounding = torch.finfo(stored.dtype).eps / 2
    torch.testing.assert_close(on_device.cpu().double(), expected, rtol=rounding + error, atol=error)


@FLOATS
@pytest.mark.parametrize("softcap", [0.0, 3.3])
def test_every_alignment_of_a_row_and_of_its_label(kernels, device, dtype, softcap):
    # An odd stride puts 16 rows at every alignment, and their labels fall in both edges and in the body.
    labels = torch.tensor([0, 40, 3, 20, 38, 11, 12, 33, -1, 41, 7, 29, 2**40, 15, 16, 1])
    assert_as_defined(kernels, device, (3 * torch.randn(16, 45)).to(dtype), lambda x: x[:, :41], labels, softcap)


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 4095, 4096, 4097, 4096 + 31, 3 * 4096])
def test_vocabularies_around_the_sizes_of_tiles(kernels, device, columns):
    stored, labels = (3 * torch.randn(2, columns + 1)).bfloat16(), torch.tensor([columns - 1, columns // 2])
    assert_as_defined(kernels, device, stored, lambda x: x[:, :-1], labels, 0.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("softcap", [1e-20, 0.5, 1e6, 1e29])
def test_the_soft_cap_keeps_its_digits_at_any_size(kernels, device, dtype, softcap):
    logits = torch.tensor([-9, -0.38, -0.37, -1e-3, 1e-6, 0.2, 0.374, 0.376, 2], dtype=dtype)[:, None]
    labels = torch.zeros(9, dtype=torch.int64, device=device)
    capped = kernels.softmax_statistics(logits.to(device), labels, softcap)[:, 2].cpu()
    expected = softcap * (logits[:, 0].double() / softcap).tanh()
    torch.testing.assert_close(capped.double(), expected, rtol=10 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "all"])
def test_the_loss_in_several_chunks(device, dtype, tolerance, reduction, options):
    inputs, weights = problem((2, 6), dtype=dtype), torch.rand(2, 6, dtype=dtype)
    options = {**options, "reduction": reduction, "upstream": 0.7}
    on_device = [x.to(device) for x in inputs]
    ours = loss_and_gradients(
        linear_cross_entropy, *on_device, token_weights=weights.to(device), workspace_bytes=6000, **options
    )
    assert_all_close([x.cpu() for x in ours], exact(*inputs, token_weights=weights, **options), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_errors_are_those_of_plain_torch(device, dtype, autocast, sixteen_bit_products):
    inputs = problem((24,), 32, 501, torch.float32 if autocast else dtype)
    truth = exact(*[x.to(dtype) for x in inputs[:3]], inputs[3], **EVERY_OPTION)
    mode, inputs = torch.autocast(device.type, dtype, enabled=autocast), [x.to(device) for x in inputs]
    ours = loss_and_gradients(mode(linear_cross_entropy), *inputs, workspace_bytes=20_000, **EVERY_OPTION)
    plain = loss_and_gradients(mode(plain_loss), *inputs, **EVERY_OPTION)
    assert relative_error(ours[0].cpu(), truth[0]) < torch.finfo(dtype).eps / 4
    for actual, stock, expected in zip(ours[1:], plain[1:], truth[1:], strict=True):
        assert actual.dtype == stock.dtype
        assert relative_error(actual.cpu(), expected) <= 1.5 * relative_error(stock.cpu(), expected)


@pytest.mark.parametrize("columns", [1, 15, 41, 4096, 2 * 4096 + 31])
def test_one_pass_at_every_alignment_leaves_the_neighbours_alone(kernels, device, columns):
    stored, labels = (8 * torch.randn(16, columns + 2 + (columns + 1) % 2)).bfloat16(), torch.randint(columns, (16,))
    labels[:2] = torch.tensor([0, columns - 1])
    on_device, logits = stored.to(device, copy=True), stored[:, :columns].double()
    row_max, sum_exp, target_logit, _ = (
        kernels.unnormalized_gradient_(on_device[:, :columns], labels.to(device)).cpu().T
    )
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close((row_max - target_logit + sum_exp.log()).double(), losses, rtol=1e-5, atol=1e-6)
    gradient = logits.softmax(1) - torch.nn.functional.one_hot(labels, columns)
    torch.testing.assert_close(
        on_device[:, :columns].cpu().double() / sum_exp[:, None], gradient, rtol=2**-7, atol=1e-6
    )
    assert torch.equal(on_device[:, columns:].cpu(), stored[:, columns:])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("sharpness", [0.1, 1, 16])
def test_one_pass_errors_are_those_of_plain_torch(device, autocast, sharpness, sixteen_bit_products):
    hidden, weight, _, labels = problem((24,), 32, 501, torch.float32 if autocast else torch.bfloat16)
    hidden, weights = (hidden.detach() * sharpness).requires_grad_(), torch.rand(24) * 1e-6
    options = {"upstream": 0.7}
    truth = exact(hidden.bfloat16(), weight.bfloat16(), None, labels, token_weights=weights, **options)
    mode = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
    inputs, options["token_weights"] = (
        (hidden.to(device), weight.to(device), None, labels.to(device)),
        weights.to(device),
    )
    with mock.patch.object(softmax, "launch", wraps=softmax.launch) as launch:
        ours = loss_and_gradients(mode(linear_cross_entropy), *inputs, workspace_bytes=20_000, **options)
    assert launch.call_args.args[0] is softmax.unnormalized_gradient_kernel
    plain = loss_and_gradients(mode(plain_loss), *inputs, **options)
    assert relative_error(ours[0], plain[0].double()) < 1e-4
    for actual, stock, expected in zip(ours[1:], plain[1:], truth[1:], strict=True):
        assert actual.dtype == stock.dtype
        assert relative_error(actual.cpu(), expected) <= 1.5 * relative_error(stock.cpu(), expected)


@pytest.mark.parametrize("sharpness", [0.01, 12], ids=["flat", "very peaked"])
@pytest.mark.parametrize("budget", [12_000, 40_000], ids=["groups", "tiles"])
def test_log_probs_errors_are_those_of_plain_torch(device, sharpness, budget, sixteen_bit_products):
    hidden, weight, _, labels = problem((12,), 128, 301, torch.bfloat16, ignored=0)
    hidden, upstream = (hidden.detach() * sharpness).requires_grad_(), torch.randn(2, 12)
    truth = exact_log_probs(hidden, weight, None, labels, upstream, temperature=0.5)
    inputs = hidden.to(device), weight.to(device), None, labels.to(device), upstream.to(device)
    ours = loss_and_gradients(stacked(linear_log_probs), *inputs, temperature=0.5, workspace_bytes=budget)
    plain = loss_and_gradients(stacked(plain_log_probs), *inputs, temperature=0.5)
    for actual, stock, expected in zip(ours, plain, truth, strict=True):
        assert relative_error(actual.cpu(), expected) <= 1.5 * relative_error(stock.cpu(), expected) + 1e-7


def test_the_loss_of_finished_logits(device):
    logits, labels = torch.randn(2, 5, 37, dtype=torch.float64, requires_grad=True), torch.randint(37, (2, 5))
    ours = causal_lm_loss(logits.to(device), None, labels)[0]
    plain = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    results = [[loss.detach().cpu(), *torch.autograd.grad(loss, logits)] for loss in (ours, plain)]
    assert_all_close(*results, 1e-12)


def test_the_selftests_checks_pass(kernels, device):
    checks = {name: check for op in OPS for name, check in child.checks_of(op, DeviceUnderTest(device, kernels))}
    if device.type == "cpu":  # The interpreter is slow, and the tests above cover the rest.
        chosen = "softmax: bf16, (voc|ext|in one)|copy: (every dim|strided|fills|empty|many)|offsets"
        checks = {name: check for name, check in checks.items() if re.match(chosen, name)}
        assert len(checks) == 10
    assert {name: child.outcome(check) for name, check in checks.items()} == dict.fromkeys(checks, ("ok", ""))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda x, y, f: (x.int(), y, f, 0.0), TypeError, "logits must be fp32"),
        (lambda x, y, f: (x[:, :0], y, f, 0.0), ValueError, "0 < columns"),
        (lambda x, y, f: (x[:, ::2], y, f, 0.0), ValueError, "must be contiguous and apart"),
        (lambda x, y, f: (x[:1].expand(3, -1), y, f, 0.0), ValueError, "must be contiguous and apart"),
        (lambda x, y, f: (x, y.int(), f, 0.0), TypeError, "labels must be torch.int64"),
        (lambda x, y, f: (x, y[:2], f, 0.0), ValueError, r"labels must be a contiguous \[3\]"),
        (lambda x, y, f: (x, y.to("meta"), f, 0.0), ValueError, "labels is on meta"),
        (lambda x, y, f: (x, y, f.double(), 0.0), TypeError, "factors must be torch.float32"),
        (lambda x, y, f: (x, y, f.T.contiguous().T, 0.0), ValueError, "factors must be a contiguous"),
        (lambda x, y, f: (x, y, f, torch.nan), ValueError, "softcap"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(kernels, device, change, kind, message, monkeypatch):
    monkeypatch.setattr(softmax, "launch", None)
    good = [x.to(device) for x in (torch.zeros(3, 8), torch.arange(3), torch.zeros(3, 4))]
    logits, labels, factors, softcap = change(*good)
    with pytest.raises(kind, match=message):
        kernels.softmax_gradient_(logits, labels, factors, softcap)
    if "factors" not in message:
        with pytest.raises(kind, match=message):
            kernels.softmax_statistics(logits, labels, softcap)
