"""Every wheel holds the C++ sources; it also holds the compiled library when torch is importable."""

import importlib.util
import runpy
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Run by path, because importing the package needs torch.
recipe = runpy.run_path("pymmperf/backend/recipe.py")


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "pymmperf", "csrc")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("csrc", target)


commands = {"build_py": BuildWithSources}
extensions = []
if importlib.util.find_spec("torch") is not None:
    commands["build_ext"] = recipe["build_command"]()
    extensions.append(recipe["extension"](Path("csrc")))

setup(license="Apache-2.0", ext_modules=extensions, cmdclass=commands)
