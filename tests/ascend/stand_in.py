"""Lays out a stand-in for the CANN toolkit: the mock runtime, a compiler that builds on the model, and set_env.sh.

Run as `python -m tests.ascend.stand_in FOLDER`, with TORCH_DEVICE_BACKEND_AUTOLOAD=0.
"""

import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from pymmperf.backend import library
from pymmperf.backend.ascend.toolkit import torch_npu_home

HERE = Path(__file__).resolve().parent
MODEL_SOURCES = [HERE / "model" / f"{name}.cpp" for name in ("arithmetic", "memory", "ordering")]
EMPTY_LIBRARIES = ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def runtime_symbols(*arguments, cwd):
    return set(re.findall(r" [UT] ((?:acl|Hccl|Msprof|rt)\w+)", run("nm", *arguments, cwd=cwd)))


def build_runtime(folder):
    """Whatever torch_npu imports and the mock lacks gets a body that names itself and aborts."""
    package = torch_npu_home()
    headers = [f"-I{package / 'include'}", f"-I{package / 'include/third_party/acl/inc'}"]
    run("g++", "-std=c++17", "-O1", "-fPIC", "-c", *headers, HERE / "mock/runtime.cpp", cwd=folder)
    binaries = [package / "lib/libtorch_npu.so", *package.glob("_C.*.so")]
    missing = runtime_symbols("-D", "-u", *binaries, cwd=folder) - runtime_symbols("runtime.o", cwd=folder)
    bodies = [f'void {name}() {{ fputs("the mock has no {name}\\n", stderr); abort(); }}' for name in sorted(missing)]
    (folder / "missing.c").write_text("\n".join(["#include <stdio.h>", "#include <stdlib.h>", *bodies]))
    run("gcc", "-shared", "-fPIC", "missing.c", "runtime.o", "-lstdc++", "-o", "libascendcl.so", cwd=folder)
    for name in EMPTY_LIBRARIES:
        run("gcc", "-shared", "-Wl,--no-as-needed", "-L.", "-lascendcl", "-o", f"lib{name}.so", cwd=folder)


def lay_out(home):
    if home.exists() and not (home / "bisheng-arguments").exists():
        raise SystemExit(f"{home} exists and is not a stand-in toolkit")
    shutil.rmtree(home, ignore_errors=True)
    records = home / f"{platform.machine()}-linux"
    for folder in (records, *[home / name for name in ("lib64", "bin", "opp", "runtime", "compiler")]):
        folder.mkdir(parents=True)
    (home / "bisheng-arguments").touch()
    (records / "ascend_toolkit_install.info").write_text("package_name=Ascend-cann-toolkit\nversion=9.1.0\n")
    shutil.copy(HERE / "mock/bisheng", home / "bin")
    (home / "model").symlink_to(HERE / "model")
    run("g++", "-std=c++17", "-O2", "-fPIC", "-c", *MODEL_SOURCES, cwd=home)
    build_runtime(home / "lib64")

    # A cache of its own, since the stamp knows nothing of the model. The host's library is the usual one.
    host = library.find_or_build().parent
    shutil.copytree(host, home / "cache" / library.cache_folder().name)
    variables = {
        "ASCEND_HOME_PATH": home,
        "ASCEND_OPP_PATH": home / "opp",
        "LD_LIBRARY_PATH": home / "lib64",
        "PYTHONPATH": HERE / "mock",
        "PYMMPERF_CACHE_DIR": home / "cache",
        "PYMMPERF_SIMULATED_NPU": "mock runtime and kernel model",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
    }
    lines = [f"export {name}={shlex.quote(str(value))}\n" for name, value in variables.items()]
    (home / "set_env.sh").write_text("".join(lines))


if __name__ == "__main__":
    lay_out(Path(sys.argv[1]).resolve())
