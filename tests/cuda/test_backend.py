"""When the CUDA kernels are used. The GPU is described by stand-ins, so these run anywhere."""

import os
import sys

import pytest
import torch
import triton

import pymmperf
from pymmperf.backend import accelerators, cuda, flag, library, loader, selftest_record
from pymmperf.backend.cuda import launch, softmax

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def an_h100(kernels, device, monkeypatch, tmp_path):
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: zeros(*shape, **options | {"device": device}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(accelerators, "_outcomes", {})
    monkeypatch.setattr(flag, "_reported_causes", set())
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path))


def test_auto_waits_for_the_selftest_and_native_does_not():
    assert pymmperf.active_backend(GPU) == "native"
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match="pymmperf selftest --device cuda"):
        assert pymmperf.active_backend(GPU) == "python"


def test_after_the_selftest_auto_needs_no_cpp_library(device, monkeypatch):
    selftest_record.grant(cuda.fingerprint(GPU))
    monkeypatch.setattr(loader, "_outcome", "There is no C++ compiler.")
    launched, on_the_gpu = [], flag.device_kernels
    # Without a GPU the tensor is on the CPU, so the op is told otherwise.
    monkeypatch.setattr("pymmperf.ops.segments.copy.device_kernels", lambda name, *_: on_the_gpu(name, GPU))
    monkeypatch.setattr(
        "pymmperf.backend.cuda.segments.launch", lambda *a, **k: launched.append(launch.launch(*a, **k))
    )
    x = torch.arange(4.0, device=device, requires_grad=True)
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match=r"no C\+\+ compiler"):
        assert pymmperf.active_backend(GPU) == "native"
        taken = pymmperf.take_segments(x, [2], [2])
        taken.sum().backward()
    assert taken.tolist() == [2, 3] and x.grad.tolist() == [0, 0, 1, 1] and len(launched) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(triton, "__version__", "4.0.0"),
        lambda patch: patch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H200"),
        lambda patch: patch.setattr(cuda, "__file__", library.__file__),
        lambda patch: patch.setattr(launch, "IS_INTERPRETED", not launch.IS_INTERPRETED),
    ],
    ids=["Triton", "GPU", "sources", "interpreter"],
)
def test_a_pass_does_not_carry_over_to_another(change, monkeypatch):
    selftest_record.grant(cuda.fingerprint(GPU))
    change(monkeypatch)
    assert not selftest_record.is_granted(cuda.fingerprint(GPU))


def test_the_interpreter_counts_as_simulated():
    assert ("simulated" in cuda.fingerprint(GPU)) == (os.environ["TRITON_INTERPRET"] == "1")


def no_compiler(*_, **__):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.setitem(sys.modules, "triton", None), "need Triton, which cannot be imported"),
        (lambda patch: patch.setattr(triton, "__version__", "3.2.0"), "this is 3.2.0"),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5)), "is sm_75"),
        (lambda patch: patch.setattr(torch.cuda, "is_available", lambda: False), "no CUDA device"),
        (lambda patch: patch.setattr(torch.version, "hip", "7.0"), "ROCm"),
        (lambda patch: patch.setattr(softmax, "launch", no_compiler), "Failed to find C compiler"),
    ],
)
def test_where_the_kernels_cannot_run_auto_falls_back_and_native_raises(change, cause, monkeypatch):
    selftest_record.grant(cuda.fingerprint(GPU))
    change(monkeypatch)
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match=cause):
        assert pymmperf.active_backend(GPU) == "python"
    with pytest.raises(RuntimeError, match=cause):
        pymmperf.active_backend(GPU)
