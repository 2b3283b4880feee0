"""Building programs from the shipped kernel source and the model."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.ascend.stand_in import HERE, MODEL_SOURCES
from tests.support.helpers import ROOT

CSRC = ROOT / "csrc"
SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_FLAGS = ["-std=c++17", "-Wall", "-Wextra", "-ffp-contract=off", f"-I{HERE / 'model'}", f"-I{CSRC}"]


class Chip(NamedTuple):
    architecture: int
    cores: int
    buffer_bytes: int


_A2_BUFFER, _950_BUFFER = (192 - 8) * 1024 - 256, 248 * 1024
CHIPS = {
    "A2 and A3, 40 cores": Chip(2201, 40, _A2_BUFFER),
    "A2 and A3, 48 cores": Chip(2201, 48, _A2_BUFFER),
    "950, 56 cores": Chip(3510, 56, _950_BUFFER),
    "950, 64 cores": Chip(3510, 64, _950_BUFFER),
    "950, 72 cores": Chip(3510, 72, _950_BUFFER),
}


class Program:
    def __init__(self, name, folder, flags):
        self._flags = [*_FLAGS, *flags]
        sources = [HERE / "model" / f"{name}.cpp", *MODEL_SOURCES, *CSRC.glob("ascend/kernels/*.asc")]
        sources += [CSRC / "core/ascend_tiling.cpp", CSRC / "core/segments.cpp"]
        with ThreadPoolExecutor(2) as pool:
            objects = pool.map(lambda source: self._compile(source, folder, "-Werror"), sources)
            self._objects = dict(zip([source.name for source in sources], objects, strict=True))
        self.path = self._link(self._objects, folder / name)

    def with_other(self, source, folder):
        """The path of a program that has `source` in place of the file of that name."""
        replaced = {source.name: self._compile(source, folder, "-w", "-O0")}
        return self._link(self._objects | replaced, folder / self.path.name)

    def _compile(self, source, folder, *flags):
        target = folder / f"{source.name}.o"
        text = subprocess.check_output(["sed", "-E", "-f", HERE / "model/launches.sed", source])
        command = ["g++", *self._flags, *flags, "-iquote", source.parent, "-x", "c++", "-c", "-", "-o", target]
        subprocess.run(command, input=text, check=True)
        return target

    def _link(self, objects, path):
        subprocess.run(["g++", *self._flags, *objects.values(), "-o", path], check=True)
        return path


def run(path, *arguments, given=None):
    return subprocess.run([path, *map(str, arguments)], input=given, capture_output=True, text=True, timeout=300)
