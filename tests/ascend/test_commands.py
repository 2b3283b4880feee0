"""What an owner of a card runs: info, selftest, a program on "auto", and the benchmark."""

import os
import shutil
import warnings
from unittest import mock

import pytest
import torch

import pymmperf
from pymmperf.backend import accelerators, flag
from pymmperf.cli import main
from tests.support.helpers import ROOT, run_python


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """With the libraries built, and no selftest on record. Calling it forgets again what "auto" has decided."""
    pymmperf.active_backend("npu")
    shutil.copytree(os.environ["PYMMPERF_CACHE_DIR"], tmp_path / "cache", ignore=shutil.ignore_patterns("selftest-*"))
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "cache"))
    # A second copy of the library would register the kernels twice.
    monkeypatch.setattr("pymmperf.backend.ascend.ctypes", mock.Mock())

    def restart(soc="Ascend910B3"):
        monkeypatch.setattr(accelerators, "_outcomes", {})
        monkeypatch.setattr(flag, "_reported_causes", set())
        monkeypatch.setattr(torch.npu, "get_device_name", lambda index: soc)

    restart()
    return restart


def on_auto():
    """The back end, and the warnings of three calls that give the right result."""
    with pymmperf.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert pymmperf.take_segments(torch.arange(4).npu(), [1], [2]).tolist() == [1, 2]
        return pymmperf.active_backend("npu"), [str(warning.message) for warning in caught]


def test_auto_uses_the_kernels_only_after_the_selftest_of_this_chip_and_toolkit(new_process, monkeypatch, capsys):
    backend, (notice,) = on_auto()
    assert backend == "python" and "`pymmperf selftest --device npu`" in notice
    assert main(["info"]) == 0 and "SoC Ascend910B3, generation A2" in capsys.readouterr().out

    assert main(["selftest"]) == 0, capsys.readouterr().out
    printed = capsys.readouterr().out
    assert "The selftest passed on npu:0" in printed and printed.count("\nok") > 20
    new_process()
    assert on_auto() == ("native", [])

    new_process("Ascend910B4")
    assert on_auto()[0] == "python"
    new_process()
    monkeypatch.delenv("PYMMPERF_SIMULATED_NPU")  # A pass on the mock vouches for no card.
    assert on_auto()[0] == "python"


@pytest.mark.parametrize(("soc", "generation"), [("Ascend910B", "910A"), ("Ascend310P3", "310P")])
def test_old_generations_use_the_fallback_with_a_message(new_process, soc, generation):
    new_process(soc)
    backend, (notice,) = on_auto()
    assert backend == "python" and f"{soc} is of generation {generation}" in notice and "selftest" not in notice
    with pytest.raises(RuntimeError, match="need A2 or later"):
        pymmperf.active_backend("npu")


def test_the_benchmark_runs_and_saves_nothing(tmp_path):
    search_path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT)])
    without_steps = "--only", "^(?!steps)"  # The mock has no fused attention. tests/bench runs them on the CPU.
    printed = run_python("-m", "bench", "--device", "npu", *without_steps, cwd=tmp_path, PYTHONPATH=search_path).stdout
    assert all(text in printed for text in ("'A2'", "ceiling", "pad_segments", "loss bf16", "Nothing was saved"))
    assert not list(tmp_path.iterdir())
    refused = run_python("-m", "bench", "--device", "npu", "--output", tmp_path / "a.json", check=False)
    assert "simulated device are not results" in refused.stderr and not list(tmp_path.iterdir())
