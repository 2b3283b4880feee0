"""What the native library is made from, and the stamp that records it.

setup.py and the first-use build both run this file by path, so it imports nothing from the package, and it
imports torch only inside functions.
"""

import copy
import hashlib
import json
import os
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

MODULE = "pymmperf._native"
LIBRARY_NAME = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
STAMP_NAME = "_native.json"

# at::parallel_for is serial without OpenMP. Instruction sets are chosen per file, by pragmas.
_OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
_COMPILE_FLAGS = ["-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", "-Wno-psabi", *_OPENMP]


def source_root() -> Path:
    """The csrc folder: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


def _files(root: Path, pattern: str) -> list[Path]:
    return sorted(path for folder in ("core", "ops", "cpu") for path in (root / folder).glob(pattern))


def required_stamp() -> dict[str, str]:
    """Everything that must be equal between the process that built a library and the one that loads it."""
    import torch

    root = source_root()
    digest = hashlib.sha256(" ".join(_COMPILE_FLAGS).encode())
    for path in _files(root, "*.cpp") + _files(root, "*.h"):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return {
        "torch": str(torch.__version__),
        "C++11 ABI": str(torch.compiled_with_cxx11_abi()),
        "Python ABI": sysconfig.get_config_var("SOABI"),
        "sources": digest.hexdigest()[:16],
    }


def checksum(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def write_stamp(path: Path, required: dict[str, str], libraries: list[Path]) -> None:
    path.write_text(json.dumps({**required, "checksum": checksum(libraries)}, indent=2) + "\n")


def extension(root: Path) -> Any:
    from torch.utils.cpp_extension import CppExtension

    # cmake/ builds core/ascend_* into the Ascend library.
    sources = [str(path) for path in _files(root, "*.cpp") if not path.name.startswith("ascend_")]
    return CppExtension(MODULE, sources, extra_compile_args=list(_COMPILE_FLAGS), extra_link_args=list(_OPENMP))


def _join_torch_sources(sources: list[str], folder: Path) -> list[str]:
    """Parsing torch's headers is most of the build, so the files that need them are compiled as one."""
    with_torch = [source for source in sources if "#include <torch/" in Path(source).read_text()]
    joined = folder / "torch_sources.cpp"
    joined.write_text("".join(f'#include "{Path(source).resolve()}"\n' for source in with_torch))
    return [str(joined), *(source for source in sources if source not in with_torch)]


def build_command() -> type:
    """torch's build_ext command, extended to write a stamp beside the library."""
    from torch.utils.cpp_extension import BuildExtension

    class StampedBuild(BuildExtension):
        def build_extension(self, listed: Any) -> None:
            joined = copy.copy(listed)
            joined.sources = _join_torch_sources(listed.sources, Path(self.build_temp))
            super().build_extension(joined)

        def run(self) -> None:
            # torch looks for ninja on PATH, which misses a virtual environment that is not activated.
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
            # Anything left by an earlier build may have been compiled against another torch.
            self.force = True
            with tempfile.TemporaryDirectory() as self.build_temp:
                super().run()
            library = Path(self.get_ext_fullpath(MODULE))
            write_stamp(library.with_name(STAMP_NAME), required_stamp(), [library])

    return StampedBuild


def build_here() -> None:
    """Write the library and its stamp into `pymmperf/` below the working directory."""
    from setuptools import setup

    setup(
        name="pymmperf",
        packages=[],
        ext_modules=[extension(source_root())],
        cmdclass={"build_ext": build_command()},
        script_args=["build_ext", "--build-lib", "."],
    )
