"""The CMake path, with a stand-in for Huawei's compiler that records its arguments."""

import os
import platform
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest

from pymmperf.backend import library
from pymmperf.backend.ascend import build, toolkit
from pymmperf.backend.library import NativeUnavailableError
from tests.support.helpers import ROOT, copy_of_the_project, run_python

HOME = Path(os.environ["ASCEND_HOME_PATH"])
SOCS = {
    **dict.fromkeys(["Ascend910B1", "Ascend910B2C", "ascend910b3", "Ascend910B4-1"], ("A2", "2201")),
    **dict.fromkeys(["Ascend910_9391", "Ascend910_9362"], ("A3", "2201")),
    **dict.fromkeys(["Ascend950PR_9579", "Ascend950DT_9596"], ("950", "3510")),
    **dict.fromkeys(["Ascend910B", "Ascend910A", "Ascend910ProB"], "generation 910A"),
    "Ascend310P3": "generation 310P",
    "Ascend310B1": "is not a",
    "": "is not a",
}


@pytest.mark.parametrize("soc", SOCS)
def test_cmake_and_python_agree_on_each_chip(soc, tmp_path):
    script = tmp_path / "show.cmake"
    script.write_text(
        f'cmake_policy(VERSION 3.18)\ninclude("{ROOT}/cmake/Architecture.cmake")\n'
        f'architecture_of("{soc}" found)\nmessage("${{found}}")'
    )
    cmake = Path(sysconfig.get_path("scripts"), "cmake")
    printed = subprocess.run([cmake, "-P", script], capture_output=True, text=True).stderr
    if isinstance(SOCS[soc], tuple):
        assert toolkit.soc_named(soc)[1:3] == SOCS[soc] and printed.strip() == SOCS[soc][1]
    else:
        assert SOCS[soc] in printed
        with pytest.raises(NativeUnavailableError, match=SOCS[soc]):
            toolkit.soc_named(soc)


@pytest.fixture
def other_home(monkeypatch, tmp_path):
    """A copy of the toolkit to change, and an empty cache."""
    home = shutil.copytree(HOME, tmp_path / "CANN toolkit", ignore=shutil.ignore_patterns("cache"))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    monkeypatch.setenv("PYMMPERF_CACHE_DIR", str(tmp_path / "cache"))
    return home


def set_version(home, text):
    (home / f"{platform.machine()}-linux/ascend_toolkit_install.info").write_text(text)


@pytest.mark.parametrize(("soc", "architecture"), [("Ascend910_9391", "2201"), ("Ascend950PR_9579", "3510")])
def test_the_compilers_arguments_and_its_error(other_home, monkeypatch, soc, architecture):
    monkeypatch.setenv("MOCK_COMPILER_ERROR", "out of cheese")
    with pytest.raises(NativeUnavailableError, match=r"(?s)Building the Ascend kernels failed.*error: out of cheese"):
        library.find_or_build(build.target(toolkit.soc_named(soc)))
    *arguments, output = (other_home / "bisheng-arguments").read_text().splitlines()
    sources = [str(ROOT / "csrc/ascend/kernels" / name) for name in ("cross_entropy.asc", "segments.asc")]
    assert arguments == ["-shared", "-fPIC", "-O3", "-std=c++17", f"--npu-arch=dav-{architecture}", *sources, "-o"]
    assert output.endswith("libpymmperf_ascend_kernels.so")


def test_what_is_missing_from_the_toolkit_is_named(other_home):
    soc = toolkit.soc_named("Ascend910B3")
    (other_home / "bin/bisheng").unlink()
    with pytest.raises(NativeUnavailableError, match=r"missing: CANN_COMPILER"):
        library.find_or_build(build.target(soc))
    set_version(other_home, "innerversion=V100R001\r\nversion=8.3.RC1\r\n")
    with pytest.raises(NativeUnavailableError, match=r"need CANN 8\.5 or later; .* is 8\.3\.RC1\."):
        build.target(soc)
    set_version(other_home, "version=8.5.0")
    with pytest.raises(NativeUnavailableError, match=r"Ascend950PR_9579 need CANN 9\.0 or later"):
        build.target(toolkit.soc_named("Ascend950PR_9579"))
    set_version(other_home, "")
    with pytest.raises(NativeUnavailableError, match=r"no CANN toolkit in .*set_env\.sh"):
        build.target(soc)


def test_another_toolkit_or_architecture_needs_another_build(other_home):
    def folder(soc):
        return library.cache_folder(build.target(toolkit.soc_named(soc)))

    first = folder("Ascend910B3")
    assert folder("Ascend910_9391") == first != folder("Ascend950PR_9579")
    set_version(other_home, "version=9.2.0-beta.1\n")
    assert (
        toolkit.find_cann(toolkit.soc_named("Ascend910B3")).version == "9.2.0-beta.1" and folder("Ascend910B3") != first
    )


def test_the_kernels_include_nothing_of_torch_or_the_standard_library():
    headers = {
        line.split()[1]
        for path in [*(ROOT / "csrc/ascend/kernels").iterdir(), ROOT / "csrc/core/ascend_tiles.h"]
        for line in path.read_text().splitlines()
        if line.startswith("#include")
    }
    own = {f'"{path.name}"' for path in (ROOT / "csrc/ascend/kernels").iterdir()}
    assert headers - own == {'"kernel_operator.h"', '"../../core/ascend_tiles.h"', "<cstdint>"}


def test_a_wheel_built_without_a_card_runs_the_kernels_without_a_compiler(tmp_path):
    source, site = copy_of_the_project(tmp_path / "source"), tmp_path / "site"
    options = "--no-build-isolation", "--no-deps", "--no-index", "-w", tmp_path
    run_python("-m", "pip", "wheel", *options, source, TORCH_DEVICE_BACKEND_AUTOLOAD=0, SOC_VERSION="ascend910b1")
    shutil.rmtree(source)
    (wheel,) = map(zipfile.ZipFile, tmp_path.glob("*.whl"))
    assert not [name for name in wheel.namelist() if "tests/" in name or "kernel_operator" in name]
    wheel.extractall(site)
    environment = {
        "PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]]),
        "PYMMPERF_BACKEND": "native",
        "PYMMPERF_CACHE_DIR": tmp_path / "cache",
        "CXX": "missing",
    }
    script = "import torch, pymmperf; print(pymmperf.take_segments(torch.arange(4).npu(), [2], [2]).tolist())"
    assert run_python("-c", script, cwd=tmp_path, **environment).stdout == "[2, 3]\n"
    without_a_card = {**environment, "TORCH_DEVICE_BACKEND_AUTOLOAD": 0, "LD_LIBRARY_PATH": ""}
    printed = run_python("-m", "pymmperf", "build", cwd=tmp_path, SOC_VERSION="Ascend910B3", **without_a_card).stdout
    assert f"npu kernels: {site}/pymmperf/_ascend.so, not loaded" in printed and not (tmp_path / "cache").exists()
