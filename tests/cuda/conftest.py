"""These tests run on the GPU if there is one. Otherwise CPU tensors go to the same kernels in Triton's interpreter,
except in the tests on several ranks, which then use the CPU's kernels and gloo."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"  # Read when a kernel is defined.


def pytest_report_header():
    import triton

    return f"Triton {triton.__version__}, on {torch.cuda.get_device_name() if HAS_GPU else 'its interpreter'}"


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def kernels(monkeypatch, device):
    from pymmperf.backend import cuda, loader
    from tests.cuda import interpreter

    if HAS_GPU:
        yield cuda.load(device)
        return
    monkeypatch.setattr(loader, "dispatched_kernels", lambda _: cuda.triton_kernels())
    with interpreter.like_a_gpu(monkeypatch):
        yield cuda.triton_kernels()


@pytest.fixture
def sixteen_bit_products(monkeypatch):
    """The CPU multiplies as a GPU does: in 16 bits, and into fp32 through torch's own `out_dtype` overload."""
    from pymmperf.ops.cross_entropy import head, wide_product

    if HAS_GPU:
        yield
        return

    def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
        assert total.dtype == out.dtype == out_dtype == torch.float32 and left.dtype == right.dtype != out_dtype
        return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)

    trial = wide_product._passes_trial.__wrapped__
    monkeypatch.setattr(head, "_cpu_multiplies", lambda _: True)
    monkeypatch.setattr(head, "has_wide_product", lambda dtype, _: dtype.itemsize == 2 and trial(dtype, "cpu"))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("addmm.dtype_out", addmm, "CPU")
        yield
