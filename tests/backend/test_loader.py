"""How the native library is found, checked and built: under real processes, and among other users."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import pymmperf
from pymmperf.backend import flag, library, loader, recipe
from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli import main
from tests.support.helpers import ROOT, run_python

NOBODY = 65534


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
    target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    target.mkdir(mode=0o755)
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


# Imports once, then forks. In place of the compiler's minute, a build copies a good library and signs a list.
EIGHT_AT_ONCE = """
import multiprocessing, shutil, sys, time, torch, pymmperf
from pymmperf.backend import library

def copy(tool, command, scratch, **environment):
    print("built", file=open(sys.argv[2], "a"), flush=True)
    time.sleep(0.5)
    shutil.copytree(sys.argv[1], scratch / "pymmperf")

def use():
    together.wait()
    assert pymmperf.take_segments(torch.arange(3), [1], [1]).item() == 1

library.run_build_step, fork = copy, multiprocessing.get_context("fork")
together = fork.Barrier(8)
processes = [fork.Process(target=use) for _ in range(8)]
[process.start() for process in processes]
[process.join() for process in processes]
print([process.exitcode for process in processes])
"""


def test_after_a_killed_build_one_of_eight_processes_builds(built, tmp_path):
    compiler, started = tmp_path / "g++", tmp_path / "started"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-c\\ *) touch "{started}"; exec sleep 300;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    command, environment = [sys.executable, "-m", "pymmperf", "build"], {**os.environ, "CXX": str(compiler)}
    builder = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while not started.exists() and builder.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        assert started.exists()
        builder.kill()  # Its compiler lives on, and must not hold the lock.
        builder.wait()
        assert list(library.cache_root().glob("*.building-*")) and library.find() is None
        log = tmp_path / "builds"
        result = run_python("-c", EIGHT_AT_ONCE, built, log, timeout=120, PYMMPERF_BACKEND="native")
    finally:
        os.killpg(builder.pid, signal.SIGTERM)
    assert result.stdout == f"{[0] * 8}\n" and log.read_text() == "built\n"
    assert sorted(path.suffix for path in library.cache_root().iterdir()) == ["", ".lock"]


@contextmanager
def without_privileges():
    """Root may write anywhere."""
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)


def test_a_read_only_cache_serves_its_library_or_says_what_to_set(built, monkeypatch):
    import fcntl  # noqa: F401 -- The other user may be unable to read Python's own folder.

    stamp = recipe.required_stamp()
    target = library.HOST._replace(required_stamp=stamp.copy)
    with tempfile.TemporaryDirectory() as root:  # Unlike tmp_path, any user can reach it.
        monkeypatch.setenv("PYMMPERF_CACHE_DIR", root)
        Path(root).chmod(0o555)
        with without_privileges(), pytest.raises(NativeUnavailableError, match=r"denied.*set PYMMPERF_CACHE_DIR"):
            library.find_or_build(target)
        Path(root).chmod(0o755)
        copy_library(built, library.cache_folder())
        Path(root).chmod(0o555)
        with without_privileges():
            assert library.find_or_build(target).parent == library.cache_folder(target)


def test_a_library_that_others_can_change_is_replaced(built, builds):
    copy_library(built, library.cache_folder())
    (library.cache_folder() / recipe.LIBRARY_NAME).chmod(0o775)
    assert library.find() is None and "other users can write to" in library.rejections()[0]
    previous = os.umask(0)
    try:
        path = library.find_or_build()
    finally:
        os.umask(previous)
    assert len(builds) == 1 and not (path.stat().st_mode | path.parent.stat().st_mode) & 0o022


def test_a_cache_that_is_open_to_all_is_refused_unless_it_is_sticky(built, builds):
    copy_library(built, library.cache_folder())
    for mode in (0o777, 0o770):
        library.cache_root().chmod(mode)
        with pytest.raises(NativeUnavailableError, match="other users can write to"):
            library.find_or_build()
    library.cache_root().chmod(0o1777)
    assert library.find() is not None and not builds


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_library_is_not_loaded(built):
    copy_library(built, library.cache_folder())
    for path in (library.cache_folder(), library.cache_root()):
        os.chown(path, NOBODY, NOBODY)
        assert library.find() is None and f"{path} belongs to another user" in library.rejections()[0]
        os.chown(path, 0, 0)


def test_links_in_the_cache_are_not_followed(built, builds, tmp_path):
    (tmp_path / "precious").write_text("data")
    library.private_cache_root()
    library.cache_folder().symlink_to(built)
    library.cache_folder().with_suffix(".lock").symlink_to(tmp_path / "precious")
    with pytest.raises(NativeUnavailableError, match="symbolic links"):
        library.find_or_build()
    assert (tmp_path / "precious").read_text() == "data" and not builds


@pytest.fixture
def volume(built, monkeypatch, tmp_path):
    """A world-writable folder with the cache somewhere below it."""
    (folder := tmp_path / "volume").mkdir()
    folder.chmod(0o777)
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(folder / "job" / "cache"))
    return folder


def swap(volume):
    """Do what any user of the volume could: put other folders at the cache's path."""
    (volume / "job").rename(volume / "moved")
    library.cache_folder().mkdir(parents=True)
    library.cache_root().chmod(0o777)
    (library.cache_folder() / recipe.LIBRARY_NAME).write_text("another library")


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_swap_after_the_check_does_not_change_what_is_loaded(built, builds, volume, tmp_path, monkeypatch, is_linked):
    if is_linked:
        (tmp_path / "link").symlink_to(volume)
        monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "link" / "job" / "cache"))
    path = library.path_to_load()
    assert len(builds) == 1 and volume not in builds[0].resolve().parents
    assert sorted(path.suffix for path in library.cache_root().iterdir()) == ["", ".lock"]
    swap(volume)
    assert path.read_bytes() == (built / recipe.LIBRARY_NAME).read_bytes()


def test_a_swap_after_the_search_is_refused(built, volume, monkeypatch):
    copy_library(built, library.cache_folder())
    found = library.find_or_build()
    monkeypatch.setattr(library, "find_or_build", lambda target: swap(volume) or found)
    with pytest.raises(NativeUnavailableError, match="other users can write to"):
        loader.load()


def test_a_library_on_a_volume_runs(built, volume):
    copy_library(built, library.cache_folder())
    script = """
import torch, pymmperf
from pymmperf.backend import loader
print(pymmperf.take_segments(torch.arange(3), [1], [1]).item(), loader.load().__file__)
"""
    assert run_python("-c", script, PYMMPERF_BACKEND="native").stdout.startswith("1 /proc/self/fd/")
