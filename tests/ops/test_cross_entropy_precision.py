"""16-bit inputs and autocast. Errors are bounded by plain torch's own error against fp64."""

import pytest
import torch

from pymmperf import linear_cross_entropy
from pymmperf.ops.cross_entropy import head, small
from tests.support.loss_reference import exact, loss_and_gradients, plain_loss, problem, relative_error

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=[False, True], ids=["widened", "16-bit products"], autouse=True)
def products(request, monkeypatch):
    """Accelerators and some CPUs multiply in 16 bits; torch emulates that on the rest."""
    monkeypatch.setattr(head, "_cpu_multiplies", lambda dtype: request.param)


def assert_as_good_as_plain(ours, plain, truth):
    assert relative_error(ours[0], truth[0]) <= max(1.2 * relative_error(plain[0], truth[0]), 1e-6)
    for actual, stock, expected in zip(ours[1:], plain[1:], truth[1:], strict=True):
        assert actual.dtype == stock.dtype
        # Adding chunks that are already rounded to 16 bits costs one more rounding.
        assert relative_error(actual, expected) <= 1.5 * relative_error(stock, expected)


@HALVES
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("workspace_bytes", [200_000, 2**28], ids=["chunks", "whole"])
@pytest.mark.parametrize(
    "options", [{}, {"softcap": 4.0, "z_loss": 0.01, "label_smoothing": 0.1}], ids=["plain", "all"]
)
def test_16_bit_inputs(loss_path, dtype, reduction, workspace_bytes, options):
    inputs, options = problem((200,), 32, 501, dtype), {**options, "reduction": reduction}
    ours = loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=workspace_bytes, **options)
    assert ours[0].dtype == torch.float32
    assert_as_good_as_plain(ours, loss_and_gradients(plain_loss, *inputs, **options), exact(*inputs, **options))


@HALVES
@pytest.mark.parametrize("hidden_is_half", [False, True])
def test_autocast(loss_path, dtype, hidden_is_half):
    hidden, weight, bias, labels = problem((200,), 32, 501)
    inputs = hidden.detach().to(dtype if hidden_is_half else torch.float32).requires_grad_(), weight, bias, labels
    autocast = torch.autocast("cpu", dtype)
    ours = loss_and_gradients(autocast(linear_cross_entropy), *inputs, workspace_bytes=200_000)
    rounded = exact(*[operand.to(dtype) for operand in inputs[:3]], labels)
    assert_as_good_as_plain(ours, loss_and_gradients(autocast(plain_loss), *inputs), rounded)


def test_the_head_gradients_error_does_not_grow_with_the_chunk_count(backend, monkeypatch):
    monkeypatch.setattr(small, "MAX_VALUES", 0)
    inputs = problem((256,), 8, 301, torch.bfloat16, ignored=0)
    truth = exact(*inputs)
    whole = loss_and_gradients(linear_cross_entropy, *inputs)
    by_token = loss_and_gradients(linear_cross_entropy, *inputs, workspace_bytes=3000)
    for index in (2, 3):
        assert relative_error(by_token[index], truth[index]) <= 1.3 * relative_error(whole[index], truth[index])


def test_a_loss_scale_keeps_small_fp16_gradients(loss_path):
    inputs = problem((200,), 32, 501, torch.float16)
    options = {"upstream": 65536.0, "reduction": "sum", "token_weights": torch.full((200,), 1e-7)}
    assert not exact(*inputs, **{**options, "upstream": 1.0})[2].half().median()  # Unscaled, most would vanish.
    ours = loss_and_gradients(linear_cross_entropy, *inputs, **options)
    assert_as_good_as_plain(ours, loss_and_gradients(plain_loss, *inputs, **options), exact(*inputs, **options))


def test_an_overflowing_loss_scale_shows_as_infinity(loss_path):
    gradients = loss_and_gradients(linear_cross_entropy, *problem(dtype=torch.float16), upstream=2.0**30)[1:]
    assert not any(gradient.isfinite().all() for gradient in gradients)
