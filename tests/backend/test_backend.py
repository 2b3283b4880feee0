"""The flag."""

import pytest
import torch

import pymmperf
from pymmperf.backend import flag
from tests.support.helpers import run_python


def test_use_backend_nests_and_restores_after_an_error():
    with pymmperf.use_backend("python"):
        with pytest.raises(KeyError), pymmperf.use_backend("auto"):
            assert pymmperf.active_backend() == "native"
            raise KeyError
        assert pymmperf.active_backend(torch.device("cpu")) == "python"
    assert pymmperf.active_backend() == "native"


def test_unknown_names_are_refused_and_change_nothing():
    with pytest.raises(ValueError, match="'cuda'"):
        pymmperf.set_backend("cuda")
    with pytest.raises(ValueError, match="None"), pymmperf.use_backend(None):
        pass
    with pytest.raises(ValueError, match=r"device .* 'abacus'"):
        pymmperf.active_backend("abacus")
    assert flag.requested_backend() == "native"


def test_devices_without_kernels(monkeypatch):
    monkeypatch.setattr(flag, "_reported_causes", set())
    x = torch.empty(6, 2, device="meta")
    with pytest.raises(RuntimeError, match="no native kernels for meta"):
        pymmperf.take_segments(x, [1], [2])
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match="meta"):
        assert pymmperf.pad_segments(x, [1] * 6, length=2).shape == (6, 2, 2)
        assert pymmperf.active_backend("meta") == "python"


def test_importing_and_the_python_back_end_need_nothing_but_torch(tmp_path):
    script = """
import sys, torch, pymmperf
print(pymmperf.active_backend(), pymmperf.take_segments(torch.arange(3), [1], [2]).tolist())
print({"transformers", "torch_npu", "megatron", "setuptools", "torch._dynamo"} & set(sys.modules))
"""
    result = run_python("-c", script, PYMMPERF_BACKEND=" Python", PYMMPERF_CACHE_DIR=tmp_path, CXX="missing")
    assert (result.stdout, result.stderr) == ("python [1, 2]\nset()\n", "") and not list(tmp_path.iterdir())


def test_a_misspelt_variable_is_named_on_first_use():
    script = "import pymmperf; print('imported'); pymmperf.plan_balance([1], [0], 1)"
    result = run_python("-c", script, check=False, PYMMPERF_BACKEND="fast")
    assert (
        result.stdout == "imported\n"
        and "ValueError: PYMMPERF_BACKEND must be" in result.stderr
        and "'fast'" in result.stderr
    )
