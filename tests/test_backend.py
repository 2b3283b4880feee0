"""The flag, and how the native library is found, checked and built."""

import json
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pymmperf
from pymmperf.backend import flag, library, loader, recipe
from pymmperf.cli import main
from tests.helpers import run_python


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


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The folder of a good library. The process then looks like a new one, with an empty cache."""
    folder = library.find_or_build().parent
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "PACKAGE_FOLDER", tmp_path / "package")
    monkeypatch.setattr(loader, "_outcome", None)
    monkeypatch.setattr(flag, "_reported_causes", set())
    return folder


def copy_library(source, target, **stamp_changes):
    target.mkdir(parents=True)
    shutil.copy(source / recipe.LIBRARY_NAME, target)
    stamp = json.loads((source / recipe.STAMP_NAME).read_text())
    (target / recipe.STAMP_NAME).write_text(json.dumps(stamp | stamp_changes))


@pytest.fixture
def builds(built, monkeypatch):
    """Replaces the compiler by a copy of the good library, and lists its runs."""
    runs = []

    def compile_by_copying(tool, command, scratch, **environment):
        runs.append(scratch)
        copy_library(built, scratch / "pymmperf")

    monkeypatch.setattr(library, "run_build_step", compile_by_copying)
    return runs


def test_without_a_compiler_auto_warns_once_and_native_raises(built, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "missing-compiler")
    with pymmperf.use_backend("auto"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [pymmperf.take_segments(torch.arange(3), [1], [1]).item() for _ in range(3)] == [1, 1, 1]
        assert pymmperf.active_backend() == "python"
    assert len(caught) == 1 and "missing-compiler" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="missing-compiler"):
        pymmperf.plan_balance([1], [0], 1)
    assert main(["build"]) == 1 and "missing-compiler" in capsys.readouterr().err


def test_a_failing_compiler_is_quoted(built, monkeypatch, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-c\\ *) echo "error: out of cheese"; exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(RuntimeError, match="out of cheese"):
        pymmperf.active_backend()
    assert [path.suffix for path in library.cache_folder().parent.iterdir()] == [".lock"]


def test_a_library_for_another_torch_falls_back_naming_both_versions(built, monkeypatch):
    copy_library(built, library.PACKAGE_FOLDER, torch="1.2.3")
    monkeypatch.setenv("CXX", "missing-compiler")
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning) as caught:
        assert pymmperf.active_backend() == "python"
    assert f"torch 1.2.3, but this is torch {torch.__version__}" in str(caught[0].message)


@pytest.mark.parametrize("key", ["torch", "C++11 ABI", "Python ABI", "sources"])
def test_a_mismatched_library_is_rebuilt_with_a_notice(built, builds, key, caplog):
    copy_library(built, library.PACKAGE_FOLDER, **{key: "other"})
    assert library.find_or_build().parent == library.cache_folder() and len(builds) == 1
    assert (
        f"{key} other, but this is {key} {recipe.required_stamp()[key]}" in caplog.text and "Compiling" in caplog.text
    )


@pytest.mark.parametrize("name", [recipe.LIBRARY_NAME, recipe.STAMP_NAME])
def test_a_truncated_file_and_an_abandoned_build_are_replaced(built, builds, name):
    folder = library.cache_folder()
    copy_library(built, folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    abandoned = folder.with_name(folder.name + ".building-x")
    abandoned.mkdir()
    assert library.find() is None
    assert library.find_or_build().read_bytes() == (built / recipe.LIBRARY_NAME).read_bytes()
    assert len(builds) == 1 and not abandoned.exists()


def test_of_many_that_need_the_library_one_builds(builds):
    together = threading.Barrier(8)

    def build(_):
        together.wait()
        return library.find_or_build()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(build, range(8)))) == 1
    assert len(builds) == 1 and library.cache_folder().parent.stat().st_mode & 0o077 == 0


def test_an_unusable_cache_is_named(built, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(RuntimeError, match="file/cache"):
        pymmperf.active_backend()


def test_without_a_home_a_wheels_library_still_loads(built, monkeypatch):
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", "~no-such-user/cache")
    with pymmperf.use_backend("auto"), pytest.warns(RuntimeWarning, match="set PYMMPERF_CACHE_DIR"):
        assert pymmperf.active_backend() == "python"
    copy_library(built, library.PACKAGE_FOLDER)
    assert library.find_or_build().parent == library.PACKAGE_FOLDER


def test_info_never_compiles(builds, capsys):
    assert main(["info"]) == 0 and "not built" in capsys.readouterr().out and not builds


def test_info_and_build_report_the_library(capsys):
    assert main(["build"]) == 0 and str(library.find()) in capsys.readouterr().out
    assert main(["info"]) == 0
    assert {"native", torch.ops.pymmperf_native.instruction_set()} <= set(capsys.readouterr().out.split())
