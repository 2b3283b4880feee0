"""When the CUDA kernels are used. The GPU is described by stand-ins, so these run anywhere."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import pymmperf
from pymmperf.backend import accelerators, cuda, flag, library, loader, selftest_record
from pymmperf.backend.cuda import first_use, launch, segments
from pymmperf.backend.kernels import OPS

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def an_h100(kernels, device, monkeypatch, tmp_path):
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: zeros(*shape, **options | {"device": device}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(cuda, "quick_check", lambda _, *rest: first_use.quick_check(device, *rest))
    monkeypatch.setattr(segments, "_compiled", {})
    monkeypatch.setattr(accelerators, "_outcomes", {})
    monkeypatch.setattr(flag, "_reported_causes", set())
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path))


def record_passes():
    for op in OPS:
        selftest_record.write(cuda.fingerprint(GPU), op, "passed")


def results():
    return [selftest_record.read(cuda.fingerprint(GPU), op) for op in OPS]


@pytest.mark.filterwarnings("error::RuntimeWarning:pymmperf")
def test_the_first_use_checks_and_records_and_the_next_process_does_not(monkeypatch):
    assert pymmperf.active_backend(GPU) == "native" and results() == [None, None]
    state = torch.get_rng_state()
    with pymmperf.use_backend("auto"):
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
            assert pymmperf.active_backend(GPU) == "native"
        assert results() == ["passed the quick check"] * 2 and torch.equal(state, torch.get_rng_state())
        monkeypatch.setattr(accelerators, "_outcomes", {})
        monkeypatch.setattr(first_use, "quick_check", None)
        assert pymmperf.active_backend(GPU) == "native"


def test_without_a_writable_cache_auto_is_still_native(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert flag.device_kernels("auto", GPU, "segments") is not None and results() == [None, None]


def test_ranks_that_record_together_never_see_half_a_record(tmp_path):
    fingerprint = cuda.fingerprint(GPU)

    def write_and_read(_):
        selftest_record.write(fingerprint, "loss", "passed the quick check")
        return selftest_record.read(fingerprint, "loss")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(200))) == {"passed the quick check"}
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        ("segments.copy_segments", "segments"),
        ("softmax.statistics", "loss"),
        ("softmax.gradient_", "loss"),
        ("softmax.unnormalized_gradient_", "loss"),
        ("scale.scale_rows_", "loss"),
    ],
)
def test_a_wrong_kernel_sends_only_its_own_op_to_the_fallback(kernel, op, monkeypatch):
    module, name = kernel.split(".")
    good = getattr(getattr(cuda, module), name)

    def wrong(x, *rest):
        result = good(x, *rest)
        (x if result is None else result).mul_(1.05)
        return result

    monkeypatch.setattr(f"pymmperf.backend.cuda.{kernel}", wrong)
    with pytest.warns(RuntimeWarning, match=f"for the {op} failed their quick check"):
        assert [name for name in OPS if flag.device_kernels("auto", GPU, name) is None] == [op]
    assert results() == [None if name == op else "passed the quick check" for name in OPS]


def test_a_failed_selftest_outweighs_the_quick_check():
    selftest_record.write(cuda.fingerprint(GPU), "loss", "failed")
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match="loss failed their last `pymmperf selftest"):
        assert pymmperf.active_backend(GPU) == "python"
    assert results() == ["passed the quick check", "failed"]


def test_after_the_selftest_auto_needs_no_cpp_library(device, monkeypatch):
    record_passes()
    monkeypatch.setattr(loader, "_outcome", "There is no C++ compiler.")
    launched, on_the_gpu = [], flag.device_kernels
    # Without a GPU the tensor is on the CPU, so the op is told otherwise.
    monkeypatch.setattr("pymmperf.ops.segments.copy.device_kernels", lambda name, *_: on_the_gpu(name, GPU, "segments"))
    monkeypatch.setattr(
        "pymmperf.backend.cuda.segments.launch", lambda *a, **k: launched.append(launch.launch(*a, **k))
    )
    x = torch.arange(4.0, device=device, requires_grad=True)
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match=r"no C\+\+ compiler"):
        assert pymmperf.active_backend(GPU) == "native"
        taken = pymmperf.take_segments(x[None], [2], [2], dim=1)[0]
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
    record_passes()
    change(monkeypatch)
    assert results() == [None, None]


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
        (lambda patch: patch.setattr(launch, "launch", no_compiler), "Failed to find C compiler"),
    ],
)
def test_where_the_kernels_cannot_run_auto_falls_back_and_native_raises(change, cause, monkeypatch):
    record_passes()
    change(monkeypatch)
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match=cause):
        assert pymmperf.active_backend(GPU) == "python"
    with pytest.raises(RuntimeError, match=cause):
        pymmperf.active_backend(GPU)
