"""What the hot paths ask of an NPU: which operators, how many host syncs, and how much memory."""

import csv
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from sitecustomize import BuiltInOperators

import pymmperf
from tests.support.loss_reference import loss_and_gradients, problem

# These only view data, or move it between devices or dtypes.
TRANSFERS = {"atleast_2d", "copy", "_to_copy", "clone", "_local_scalar_dense"}


class Call(NamedTuple):
    name: str
    dtype: str
    """That its data is computed in."""
    is_sync: bool
    staged_bytes: int
    """Of the fp32 copies that an A2 makes to mix 16-bit and fp32 operands."""


def describe(operator, args, kwargs, device, tensors, result):
    name = operator.overloadpacket.__name__.removesuffix("_")
    has_mask = name == "index" and any(x.dtype == torch.bool for x in tensors)
    is_sync = has_mask or device.type == "cpu" or torch.Tag.data_dependent_output in operator.tags or name == "nonzero"
    data = args[0][0] if name in ("cat", "stack") else args[1] if name == "where" else args[0]
    is_made = not isinstance(data, torch.Tensor) or name.startswith("new_") or name.endswith("_like")
    dtype = result.dtype if is_made or name in ("sum", "cumsum") else data.dtype
    staged = 0
    if name in ("mul", "add", "sub", "div") and len({x.dtype for x in tensors}) > 1:
        dtype = torch.result_type(*args[:2])
        narrow = [x for x in (*tensors, result) if x.dtype in (torch.bfloat16, torch.float16)]
        staged = 4 * sum(x.numel() for x in narrow)
    return Call(name, str(dtype).removeprefix("torch."), is_sync, staged)


@contextmanager
def recorded():
    calls, on_host = [], BuiltInOperators._on_host

    def record(*arguments):
        result = on_host(*arguments)
        calls.append(describe(*arguments, result))
        return result

    with mock.patch.object(BuiltInOperators, "_on_host", staticmethod(record)):
        yield calls


def outside_the_ai_core(calls):
    with Path(__file__).with_name("ai_core.csv").open() as file:
        rows = csv.DictReader(line for line in file if not line.startswith("#"))
        table = {(name, dtype) for row in rows for name in row["aten"].split() for dtype in row["dtypes"].split()}
    return {(call.name, call.dtype) for call in calls if call.name not in TRANSFERS} - table


def syncs(calls):
    return sum(call.is_sync for call in calls)


def on_npu(*tensors):
    return [x.detach().npu().requires_grad_(x.requires_grad) for x in tensors]


def test_the_record_shows_a_slow_operator_a_sync_and_a_cast():
    integers, halves, factor = on_npu(torch.arange(4), torch.ones(100).bfloat16(), torch.ones(1))
    with recorded() as calls:
        integers.cumsum(0).tolist()
        halves.mul_(factor)
    assert outside_the_ai_core(calls) == {("cumsum", "int64")} and syncs(calls) == 1 and calls[-1].staged_bytes == 800


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("lengths", [[5, 0, 11], [1, 2, 1] * 32], ids=["few runs", "many runs"])
def test_copies_stay_on_the_ai_core_and_never_sync(backend, dtype, lengths):
    (x,) = on_npu(torch.ones(sum(lengths), 3, dtype=dtype, requires_grad=dtype.is_floating_point))
    with recorded() as calls:
        rows = pymmperf.unpad_segments(pymmperf.pad_segments(x, lengths, fill=1), lengths)
        rows = pymmperf.zigzag_restore(rows, world_size=2, scale=0.5 if x.requires_grad else 1)
        rows = pymmperf.take_segments(rows, [0] * len(lengths), lengths)
        if x.requires_grad:
            rows.backward(rows.detach())
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 0


EVERY_OPTION = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 9.0, "reduction": "none"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "all"])
def test_the_loss_stays_on_the_ai_core_and_syncs_once_a_loop(backend, dtype, options):
    hidden, weight, bias, labels, weights = on_npu(*problem((3, 20), 16, 301, dtype), torch.rand(3, 19))

    def step():
        inputs = hidden[:, :-1], weight, bias, labels[:, 1:]
        loss_and_gradients(
            pymmperf.linear_cross_entropy, *inputs, token_weights=weights, workspace_bytes=50_000, **options
        )

    step()  # The first call tries the wide product.
    with recorded() as calls:
        step()
    loops = 2 if options or dtype == torch.float16 else 1
    assert outside_the_ai_core(calls) == set() and syncs(calls) == loops


@pytest.mark.parametrize("mode", ["micro_batch_mean", "sample_mean", "token_mean", "sqrt_weighted"])
def test_the_causal_loss_stays_on_the_ai_core_and_syncs_twice(backend, mode):
    hidden, weight, _, labels = on_npu(*problem((3, 20), 16, 301, torch.bfloat16))
    pymmperf.causal_lm_loss(hidden, weight, labels)  # The first call tries the wide product.
    with recorded() as calls:
        pymmperf.causal_lm_loss(hidden, weight, labels, mode=mode, cu_seqlens=[0, 7, 20, 40, 60])[0].backward()
    assert outside_the_ai_core(calls) == set() and syncs(calls) == 2


@pytest.mark.parametrize("tokens", [4, 40], ids=["one chunk", "several"])
def test_the_backward_pass_stays_within_the_budget(backend, tokens):
    budget = 200_000
    hidden, weight, _, labels = on_npu(*problem((tokens,), 64, 2048, torch.bfloat16, ignored=0))
    loss = pymmperf.linear_cross_entropy(hidden, weight, labels, workspace_bytes=budget) / 3
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()  # It includes the gradients, which the forward pass made.
    with recorded() as calls:
        loss.backward()
    staged = max(call.staged_bytes for call in calls)
    assert 0 < torch.npu.max_memory_allocated() - before + staged <= budget < weight.nbytes
