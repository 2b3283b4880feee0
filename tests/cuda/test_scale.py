"""The Triton kernel that scales rows, against a product in at least fp32 on the host."""

import pytest
import torch

from pymmperf import linear_cross_entropy
from pymmperf.backend.cuda import scale
from tests.support.helpers import assert_same_bits
from tests.support.loss_reference import assert_all_close, exact, loss_and_gradients, problem


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [0, 5, 8192, 8192 + 7])
def test_each_value_is_rounded_once_and_its_neighbours_stay(kernels, device, dtype, width, monkeypatch):
    monkeypatch.setattr(scale, "_MAX_PROGRAMS", 2)
    stored = torch.randn(5, width).to(dtype)
    factors = torch.tensor([1 / 3, 1, -7], dtype=torch.promote_types(dtype, torch.float32))
    on_device, expected = stored.to(device, copy=True), stored.clone()
    kernels.scale_rows_(on_device[1:-1], factors.to(device))
    expected[1:-1] = stored[1:-1].to(factors.dtype) * factors[:, None]
    assert_same_bits(on_device.cpu(), expected)


@pytest.mark.parametrize("upstream", [1.0, 0.0, -1 / 3])
def test_the_loss_hands_over_scaled_gradients_for_a_transposed_head(device, upstream):
    hidden, weight, bias, labels = problem()
    inputs = hidden, weight.detach().T.contiguous().T.requires_grad_(), bias, labels
    ours = loss_and_gradients(linear_cross_entropy, *[x.to(device) for x in inputs], upstream)
    if upstream:
        assert_all_close([x.cpu() for x in ours], exact(*inputs, upstream), 1e-5)
    else:
        assert not any(gradient.any() for gradient in ours[1:])


def test_bad_arguments_are_refused_before_any_launch(kernels, device, monkeypatch):
    monkeypatch.setattr(scale, "launch", None)
    x = torch.ones(2, 3, device=device)
    for arguments in ((x.T, x[0]), (x.int(), x[:, 0]), (x[0], x[0]), (x, x[0]), (x, x[:, 0].to("meta"))):
        with pytest.raises(ValueError, match="must be"):
            kernels.scale_rows_(*arguments)
