"""A record of the torch operators that run on the mock NPU."""

import csv
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from sitecustomize import BuiltInOperators

# These only view data, or move it between devices or dtypes.
TRANSFERS = {"atleast_2d", "copy", "_to_copy", "clone", "_local_scalar_dense"}


class Call(NamedTuple):
    name: str
    dtype: str
    """That its data is computed in."""
    is_sync: bool
    staged_bytes: int
    """Of the fp32 copies that an A2 makes to mix 16-bit and fp32 operands."""
    caller: str
    """The innermost module outside torch and the tests. Autograd's own formulas have none."""
    size: int
    """The bytes of its result."""


def _caller():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (name := frame.f_globals.get("__name__", "")).startswith(("pymmperf", "transformers")):
            return f"{name}.{frame.f_code.co_name}"
    return ""


def describe(operator, args, kwargs, device, tensors, result):
    name = operator.overloadpacket.__name__.removesuffix("_")
    has_mask = name == "index" and any(x.dtype == torch.bool for x in tensors)
    is_sync = has_mask or device.type == "cpu" or torch.Tag.data_dependent_output in operator.tags or name == "nonzero"
    data = args[0][0] if name in ("cat", "stack") else args[1] if name == "where" else args[0]
    is_made = not isinstance(data, torch.Tensor) or name.startswith("new_") or name.endswith("_like")
    dtype = getattr(result, "dtype", None) if is_made or name in ("sum", "cumsum") else data.dtype
    staged = 0
    if name in ("mul", "add", "sub", "div") and len({x.dtype for x in tensors}) > 1:
        dtype = torch.result_type(*args[:2])
        narrow = [x for x in (*tensors, result) if x.dtype in (torch.bfloat16, torch.float16)]
        staged = 4 * sum(x.numel() for x in narrow)
    return Call(name, str(dtype).removeprefix("torch."), is_sync, staged, _caller(), getattr(result, "nbytes", 0))


@contextmanager
def recorded():
    calls, on_host = [], BuiltInOperators._on_host

    def record(*arguments):
        result = on_host(*arguments)
        calls.append(describe(*arguments, result))
        return result

    with mock.patch.object(BuiltInOperators, "_on_host", staticmethod(record)):
        yield calls


@cache
def _ai_core():
    with Path(__file__).with_name("ai_core.csv").open() as file:
        rows = csv.DictReader(line for line in file if not line.startswith("#"))
        return {(name, dtype) for row in rows for name in row["aten"].split() for dtype in row["dtypes"].split()}


def outside_the_ai_core(calls):
    return {(call.name, call.dtype) for call in calls if call.name not in TRANSFERS} - _ai_core()


def syncs(calls):
    return sum(call.is_sync for call in calls)


def on_npu(*tensors):
    return [x.detach().npu().requires_grad_(x.requires_grad) for x in tensors]
