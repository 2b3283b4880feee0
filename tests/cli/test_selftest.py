"""`pymmperf selftest`: that its checks notice broken kernels, and that only a pass clears them."""

import os
import re
from types import SimpleNamespace

import pytest
import torch

from pymmperf.backend import accelerators, flag, library, selftest_record
from pymmperf.backend.kernels import OPS
from pymmperf.cli import devices, main, native, selftest
from pymmperf.cli.selftest import child, subprocess_runner
from pymmperf.cli.selftest.device_under_test import DeviceUnderTest

CPU, CARD, FINGERPRINT = torch.device("cpu"), torch.device("cuda", 0), {"chip": "imaginary"}


def checks_of(kernels):
    return {name: check for op in OPS for name, check in child.checks_of(op, DeviceUnderTest(CPU, kernels))}


def results():
    return [selftest_record.read(FINGERPRINT, op) for op in OPS]


def record_passes():
    for op in OPS:
        selftest_record.write(FINGERPRINT, op, "passed")


def test_the_cpu_kernels_pass_every_check():
    checks = checks_of(flag.device_kernels("native", CPU, "loss"))
    assert {name: child.outcome(check) for name, check in checks.items()} == dict.fromkeys(checks, ("ok", ""))


def test_kernels_without_fp64_are_not_asked_for_it():
    kernels = flag.device_kernels("native", CPU, "loss")
    every, fewer = [checks_of(kernels._replace(has_float64=has)) for has in (True, False)]
    assert every.keys() - fewer.keys() == {name for name in every if re.search("fp64|16-byte", name)} != set()


def truncating_gradient(good, logits, labels, factors, softcap):
    wide = logits.float()
    good(wide, labels, factors, softcap)
    logits.copy_(wide.view(torch.int32).bitwise_and_(-(1 << 16)).view(torch.float32))


def overrunning_gradient(good, logits, *rest):
    good(logits, *rest)
    if logits.storage_offset():
        logits.as_strided((1,), (1,), logits.storage_offset() + logits.shape[1]).zero_()


SABOTAGE = [
    ("copy: fills", "copy_segments", lambda good, *a: good(*a[:5], a[5] or 0, a[6])),  # Loses the sign of -0.
    ("copy: scaled bf16", "copy_segments", lambda good, *a: good(*a[:6], torch.tensor(a[6]).bfloat16().item())),
    (
        "copy: strided",
        "copy_segments",
        lambda good, x, *a: good(x.as_strided(x.shape, x.new_empty(x.shape).stride(), 0), *a),
    ),
    ("copy: many short", "copy_segments", lambda good, x, table, *a: good(x, table[:1024], *a)),
    ("softmax: fp32, small", "softmax_statistics", lambda good, x, labels, *a: good(x, labels.int().long(), *a)),
    ("softmax: fp32, small", "softmax_statistics", lambda good, x, labels, _, *a: good(x, labels, 0.0, *a)),
    ("softmax: fp32, small", "softmax_gradient_", lambda good, x, y, f, cap: good(x, y, f[:, :4].contiguous(), cap)),
    ("softmax: fp16, vocab", "softmax_statistics", lambda good, x, *a: good(x[:, :-1], *a)),
    ("softmax: fp32, extreme", "softmax_statistics", lambda good, x, *a: good(x.nan_to_num(0, 1, -torch.inf), *a)),
    ("softmax: bf16, small", "softmax_gradient_", truncating_gradient),
    ("softmax: fp16, small", "softmax_gradient_", overrunning_gradient),
    ("order: segments", "copy_segments", lambda good, x, *a: good(torch.zeros_like(x), *a)),
    (
        "loss: fp32, every",
        "softmax_gradient_",
        lambda good, x, y, f, cap: good(x, y, f * torch.tensor([1, 1, 0, 1]), cap),
    ),
]


@pytest.mark.parametrize(("check_name", "kernel", "fault"), SABOTAGE)
def test_a_wrong_value_fails_its_check(check_name, kernel, fault, monkeypatch):
    good = flag.device_kernels("native", CPU, "loss")
    broken = good._replace(**{kernel: lambda *arguments: fault(getattr(good, kernel), *arguments)})
    monkeypatch.setattr(flag.loader, "dispatched_kernels", lambda _: broken)
    (check,) = [check for name, check in checks_of(broken).items() if name.startswith(check_name)]
    verdict, detail = child.outcome(check)
    assert verdict == "FAILED" and re.search("differ from the fallback's|relative error|with a NaN", detail)


def test_a_real_child_names_a_wrong_kernel_and_then_one_that_crashes(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("""
import ctypes, resource
from pymmperf.backend import loader
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
good = loader.dispatched_kernels(loader.load())
def copy(x, *rest):
    result = good.copy_segments(x, *rest)
    return {2: lambda: result + 1, 8: lambda: ctypes.string_at(0)}.get(x.element_size(), lambda: result)()
loader.dispatched_kernels = lambda _: good._replace(copy_segments=copy)
""")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{library.PACKAGE_FOLDER.parent}")
    assert main(["selftest", "--device", "cpu"]) == 1
    printed = capfd.readouterr()
    assert [line.split()[0] for line in printed.out.splitlines()] == ["ok", "ok", "FAILED", "ok", "CRASHED"]
    assert "signal 11" in printed.out
    assert re.search(r"failed on cpu: copy: 2-byte .*; copy: 8-byte .* \(crashed\)", printed.err)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Runs the command on an imaginary card. Its child does as it is told, and saves the seconds of importing torch."""
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(selftest, "chosen_device", lambda _: CARD)

    def run(build="", check="", verdict="ok", end=""):
        script = f"""
import json, os, sys, time
send = lambda *message: os.write(int(sys.argv[2]), json.dumps(message).encode() + b"\\n")
open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
send("fingerprint", {FINGERPRINT})
send("begin", "build", None); {build}
send("outcome", "ok", "")
send("begin", "the check", "loss"); {check}
send("outcome", {verdict!r}, "")
send("finished"); {end}
"""
        monkeypatch.setattr(subprocess_runner, "_SCRIPT", script)
        return main(["selftest", "--timeout", "0.5" if "sleep" in script else "60"])

    return run


def test_a_pass_is_recorded_however_long_the_build(card, capsys):
    assert card(build="time.sleep(1)") == 0 and results() == ["passed"] * 2
    assert "chip imaginary" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"verdict": "FAILED"}, "the check."),
        ({"check": "time.sleep(600)"}, "the check (hung)"),
        ({"check": "os.kill(os.getpid(), 9)"}, "the check (crashed)"),
        ({"check": "sys.exit(0)"}, "the check (crashed)"),
        ({"build": "sys.exit(3)"}, "build (crashed)"),
        ({"end": "sys.exit(3)"}, "exit (crashed)"),
    ],
)
def test_a_wrong_value_fails_its_op_and_a_lost_child_fails_all(card, fault, named, capsys, tmp_path):
    record_passes()
    assert card(**fault) == 1 and results() == ["passed" if "verdict" in fault else "failed", "failed"]
    assert named in capsys.readouterr().err
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_record_that_cannot_be_written_is_an_error(card, monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert card() == 1 and "cannot be recorded" in capsys.readouterr().err
    assert card(verdict="FAILED") == 1 and "the check" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "tpu"], "'tpu'"),
        (["--device", "cuda:x"], "'cuda:x'"),
        (["--device", "cuda"], "no cuda device"),
        (["--timeout", "0"], "--timeout"),
        (["--timeout", "nan"], "--timeout"),
    ],
)
def test_bad_options(options, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["selftest", *options]) == 1 and message in capsys.readouterr().err


def test_the_default_device_is_an_accelerator_if_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.chosen_device(None) == CPU
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert devices.chosen_device(None) == CARD and devices.chosen_device("cuda:1").index == 1
    with pytest.raises(ValueError, match="the last cuda device is cuda:1"):
        devices.chosen_device("cuda:2")


def test_info_shows_an_accelerator_and_only_build_loads_it(monkeypatch, tmp_path, capsys):
    loaded = []
    module = SimpleNamespace(fingerprint=lambda _: FINGERPRINT, load=loaded.append, quick_check=None)
    monkeypatch.setattr(native, "available_accelerators", lambda: [CARD])
    monkeypatch.setattr(accelerators, "accelerator", lambda _: module)
    assert main(["build"]) == 0 and loaded.pop() == CARD

    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path))
    assert main(["info"]) == 0 and re.search(r"chip imaginary\ncuda segments: +not passed", capsys.readouterr().out)
    record_passes()
    assert main(["info"]) == 0 and re.search("cuda loss: +passed", capsys.readouterr().out) and not loaded

    def refuse(_):
        raise library.NativeUnavailableError("The chip is too old.")

    module.fingerprint = refuse
    assert main(["info"]) == 0 and "too old" in capsys.readouterr().out
