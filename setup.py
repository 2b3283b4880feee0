"""Every wheel holds the sources. It also holds the compiled library when torch is importable, and the Ascend
library when CANN and torch_npu are there too."""

import importlib.util
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Run by path, because importing the package needs torch.
recipe = runpy.run_path("pymmperf/backend/recipe.py")


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib, "pymmperf")
        for folder in ("csrc", "cmake"):
            shutil.rmtree(package / folder, ignore_errors=True)
            shutil.copytree(folder, package / folder)
        if has_torch and importlib.util.find_spec("torch_npu") is not None:
            build_ascend(package)


def build_ascend(package: Path) -> None:
    """A missing toolkit or card leaves the build to the first use, but a compiler's error ends the install."""
    sys.path.insert(0, str(Path.cwd()))
    from pymmperf.backend.ascend import build
    from pymmperf.backend.library import NativeUnavailableError

    try:
        target = build.target(build.soc_to_build_for())
    except NativeUnavailableError as error:
        print(f"pymmperf: the wheel will hold no Ascend library. {error}", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as scratch:
        target.compile(Path(scratch))
        shutil.copytree(Path(scratch, "pymmperf"), package, dirs_exist_ok=True)


commands = {"build_py": BuildWithSources}
extensions = []
has_torch = importlib.util.find_spec("torch") is not None
if has_torch:
    commands["build_ext"] = recipe["build_command"]()
    extensions.append(recipe["extension"](Path("csrc")))

setup(license="Apache-2.0", ext_modules=extensions, cmdclass=commands)
