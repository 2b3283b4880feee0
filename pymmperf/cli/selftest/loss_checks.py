"""The softmax kernels and the whole loss, against the fallback in fp64."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pymmperf.backend.flag import use_backend
from pymmperf.backend.kernels import accumulation_dtype
from pymmperf.cli.selftest.device_under_test import (
    Check,
    DeviceUnderTest,
    MismatchError,
    expect_near_in_norm,
    expect_same_bits,
    expect_within,
)
from pymmperf.loss.linear import linear_cross_entropy
from pymmperf.ops.cross_entropy.kernels import FallbackSoftmax
from pymmperf.ops.cross_entropy.workspace import Workspace

_LARGE_VOCABULARY = 152_064
# Of the kernels' own arithmetic, whose exp and tanh may be the hardware's.
_ARITHMETIC_ERROR = {torch.float32: 5e-5, torch.float64: 1e-12}
# Of the whole loss. fp32 leaves room for matrix products in TF32.
_LOSS_TOLERANCE = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2, torch.float64: 1e-10}
# Kernels may count smaller probabilities as 0, and may report any finite peak below the second for a row of -inf.
_NEGLIGIBLE, _FAR_BELOW = 1e-22, -1e30


def checks(dut: DeviceUnderTest) -> Iterator[Check]:
    for dtype, name in dut.floats().items():
        yield f"softmax: {name}, small odd vocabularies", partial(_small_vocabularies, dut, dtype)
        yield f"softmax: {name}, vocabulary of {_LARGE_VOCABULARY:,}", partial(_large_vocabulary, dut, dtype)
        yield f"softmax: {name}, extreme and infinite logits", partial(_extremes, dut, dtype)
        yield f"loss: {name}, every option", partial(_options, dut, dtype)
        yield (
            f"loss: {name}, vocabulary of {_LARGE_VOCABULARY:,}",
            partial(_compare_loss, dut, dtype, 3, _LARGE_VOCABULARY),
        )
    if dut.kernels.unnormalized_gradient_:
        yield "softmax: bf16, in one pass", partial(_one_pass, dut)


def random_logits(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    return (3 * torch.randn(rows, columns)).to(dtype)


class Expectation:
    """The fallback's results for some logits, with the error that a right kernel may have."""

    def __init__(self, logits: Tensor, labels: Tensor, softcap: float, with_entropy: bool = False) -> None:
        self._what = f"{list(logits.shape)} logits with softcap {softcap}"
        self._dtype, self._wide = logits.dtype, accumulation_dtype(logits.dtype)
        softmax = FallbackSoftmax(softcap, Workspace(logits.device, huge_pages=False), with_entropy=with_entropy)
        self._statistics = softmax.statistics(logits.to(torch.float64, copy=True), labels)
        self._statistics[:, 0].clamp_(min=_FAR_BELOW)
        shift, (scale, uniform, hit, tilt) = self._statistics[:, 0], torch.randn(4, len(logits), dtype=torch.float64)
        self.factors = torch.stack([shift, scale, uniform / 64, hit, *[tilt] * with_entropy], dim=1).to(self._wide)
        self._gradient = logits.to(torch.float64, copy=True)
        softmax.recomputed_gradient_(self._gradient, labels, self.factors.double())

        # Errors are relative to the terms of a sum, which may cancel.
        z = (softcap * (logits.double() / softcap).tanh() if softcap else logits.double()).nan_to_num(neginf=_FAR_BELOW)
        is_label = torch.arange(logits.shape[1]) == labels[:, None]
        shifted = z - shift[:, None]
        tilted = scale.abs()[:, None] + with_entropy * tilt.abs()[:, None] * (1 - shifted)
        terms = tilted * shifted.exp() + self.factors[:, 2:3].abs()
        error, limits = _ARITHMETIC_ERROR[self._wide], torch.finfo(logits.dtype)
        rounding = limits.eps / 2 * self._gradient.abs() + limits.eps * limits.tiny + _NEGLIGIBLE
        self._gradient_allowance = error * (terms + is_label * hit.abs()[:, None]) + rounding
        sizes = self._statistics.abs() + torch.tensor([1.0, 0, 1, 0, *[0] * with_entropy])
        sizes[:, 4:] += sizes[:, 1:2]
        sizes[:, 3] = z.abs().sum(1) / 4 + 1
        self._statistics_allowance = error * sizes

    def check_statistics(self, actual: Tensor) -> None:
        actual = actual.cpu()
        if actual.shape == self._statistics.shape:
            actual[:, 0].masked_fill_(actual[:, 0].isfinite() & (actual[:, 0] < _FAR_BELOW), _FAR_BELOW)
        what = f"the statistics of {self._what}"
        expect_within(what, actual, self._wide, self._statistics, self._statistics_allowance)

    def check_gradient(self, actual: Tensor) -> None:
        expect_within(f"the gradient of {self._what}", actual, self._dtype, self._gradient, self._gradient_allowance)


def _compare_softmax(dut: DeviceUnderTest, logits: Tensor, labels: Tensor, softcap: float, margin: int = 0) -> None:
    for with_entropy in (False, True):
        _compare_kernels(dut, logits, labels, softcap, margin, with_entropy)


def _compare_kernels(
    dut: DeviceUnderTest, logits: Tensor, labels: Tensor, softcap: float, margin: int, with_entropy: bool
) -> None:
    """Each row lies between two margins, which must stay as they are."""
    expectation, columns = Expectation(logits, labels, softcap, with_entropy), slice(margin, margin + logits.shape[1])
    framed = torch.nn.functional.pad(logits, (margin, margin), value=1000)
    on_device, labels = dut.put(framed), dut.put(labels)
    expectation.check_statistics(dut.kernels.softmax_statistics(on_device[:, columns], labels, softcap, with_entropy))
    dut.kernels.softmax_gradient_(on_device[:, columns], labels, dut.put(expectation.factors), softcap)
    after = on_device.cpu()
    expectation.check_gradient(after[:, columns])
    framed[:, columns] = after[:, columns]
    expect_same_bits("the memory around the logits", after, framed)


def _small_vocabularies(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    for columns, softcap, margin in ((1, 0.0, 0), (7, 2.0, 0), (257, 0.0, 3), (1031, 30.0, 1), (8195, 0.0, 0)):
        # The last three labels are in other vocabulary shards. The very last would be in this one as an int32.
        labels = torch.tensor([0, columns - 1, columns // 2, -1, columns, 2**32])
        _compare_softmax(dut, random_logits(len(labels), columns, dtype), labels, softcap, margin)
    for rows in (0, 67):  # None, and more than an NPU has cores.
        _compare_softmax(dut, random_logits(rows, 33, dtype), torch.randint(33, (rows,)), 0.0)


def _large_vocabulary(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    for columns, softcap in ((_LARGE_VOCABULARY, 0.0), (_LARGE_VOCABULARY + 1, 30.0)):
        logits = random_logits(2, columns, dtype)
        logits[0, -1] = logits[1, 0] = 20  # A peak that comes last, and one that comes first.
        _compare_softmax(dut, logits, torch.tensor([77_777, columns - 1]), softcap)


def _extremes(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    logits, labels = random_logits(5, 9001, dtype), torch.tensor([1, 9000, -1, 3, 4])
    logits[0, ::2] = logits[1, :-1] = logits[2] = -math.inf
    logits[3] += 200
    logits[4] -= 200
    for softcap in (0.0, 5.0):
        _compare_softmax(dut, logits, labels, softcap)

    # A loss scaler relies on seeing an overflow.
    logits = random_logits(3, 300, dtype)
    logits[0, 17], logits[1, 299] = math.nan, math.inf
    statistics = dut.kernels.softmax_statistics(dut.put(logits), dut.put(labels[:3]), 0.0).cpu()
    if statistics[:, :2].isfinite().all(1).tolist() != [False, False, True]:
        raise MismatchError(f"rows with a NaN, with an infinity and with neither gave {statistics.tolist()}")
    if dut.kernels.softmax_statistics(dut.put(logits), dut.put(labels[:3]), 5.0).cpu()[0, :2].isfinite().all():
        raise MismatchError("the soft cap made a NaN finite")
    gradient = dut.put(torch.zeros(3, 300, dtype=dtype))
    scales = [math.nan, math.inf, 1e6]  # The last overflows fp16 only as it is rounded.
    factors = torch.tensor([[0, scale, 0, 0] for scale in scales], dtype=accumulation_dtype(dtype))
    dut.kernels.softmax_gradient_(gradient, dut.put(labels[:3]), dut.put(factors), 0.0)
    if gradient.cpu()[:, 0].isfinite().tolist() != [False, False, dtype != torch.float16]:
        raise MismatchError(f"gradients of {scales} were stored as {gradient.cpu()[:, 0].tolist()}")


def _one_pass(dut: DeviceUnderTest) -> None:
    assert dut.kernels.unnormalized_gradient_
    logits, labels = random_logits(6, 20_001, torch.bfloat16), torch.tensor([0, 20_000, 9000, 3, 4, 12_345])
    logits[1, :-1:2] = logits[2, :8500] = -math.inf
    logits[3, 9000], logits[3, 19_000] = 150, 175  # Each is far above all that came before it.
    logits[4] -= 200
    overwritten, exact = dut.put(logits), logits.double()
    statistics = dut.kernels.unnormalized_gradient_(overwritten, dut.put(labels)).cpu()
    row_max, sum_exp, target_logit, _ = statistics.unbind(1)
    losses = torch.nn.functional.cross_entropy(exact, labels, reduction="none")
    error = _ARITHMETIC_ERROR[torch.float32]
    expect_within("the losses", row_max - target_logit + sum_exp.log(), torch.float32, losses, error * (1 + losses))
    is_label = torch.nn.functional.one_hot(labels, logits.shape[1])
    gradient = (exact.softmax(1) - is_label) * sum_exp[:, None]
    allowance = torch.finfo(logits.dtype).eps * gradient.abs() + (error * is_label + _NEGLIGIBLE) * sum_exp[:, None]
    expect_within("the unnormalized gradient", overwritten, logits.dtype, gradient, allowance)


def _options(dut: DeviceUnderTest, dtype: torch.dtype) -> None:
    tokens, vocabulary = 13, 301
    compare = partial(_compare_loss, dut, dtype, tokens, vocabulary)
    extras = {"bias": torch.randn(vocabulary).to(dtype), "token_weights": torch.arange(tokens) % 4 / 2}
    for budget in ({}, {"workspace_bytes": 8 << 10 if dtype == torch.float64 else 16 << 10}):  # One chunk, and several.
        compare(**budget)
        compare(reduction="sum", label_smoothing=0.1, z_loss=0.01, softcap=4.0, **extras, **budget)
        compare(reduction="none", ignore_index=5, **extras, **budget)


def _compare_loss(dut: DeviceUnderTest, dtype: torch.dtype, tokens: int, vocabulary: int, **options: Any) -> None:
    width = 16
    labels = torch.randint(vocabulary, (tokens,))
    labels[1::5] = options.get("ignore_index", -100)
    hidden, weight = torch.randn(tokens, width).to(dtype), (torch.randn(vocabulary, width) / 3).to(dtype)
    arguments = {"hidden": hidden, "weight": weight, "labels": labels, **options}
    grad_output = 256 * (torch.rand(tokens if options.get("reduction") == "none" else ()) + 0.5)  # As a loss scale is.

    def loss_and_gradients(backend: Literal["native", "python"], place: Any) -> dict[str, Tensor]:
        placed = {name: place(x) if isinstance(x, Tensor) else x for name, x in arguments.items()}
        operands = {name: placed[name].requires_grad_() for name in ("hidden", "weight", "bias") if name in placed}
        with use_backend(backend):
            loss = linear_cross_entropy(**placed)
        gradients = torch.autograd.grad((loss * place(grad_output)).sum(), list(operands.values()))
        return {"the loss": loss, **{f"the gradient of {name}": x for name, x in zip(operands, gradients, strict=True)}}

    expected = loss_and_gradients("python", lambda x: x.to(torch.float64, copy=True) if x.is_floating_point() else x)
    for name, actual in loss_and_gradients("native", dut.put).items():
        what = f"{name} with {', '.join(options) or 'no options'}"
        result_dtype = accumulation_dtype(dtype) if name == "the loss" else dtype
        expect_near_in_norm(what, actual, result_dtype, expected[name].detach(), _LOSS_TOLERANCE[dtype])
