"""What this machine has: the chip, CANN and torch_npu. Nothing here compiles."""

import importlib.util
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from pymmperf.backend import recipe
from pymmperf.backend.library import NativeUnavailableError

_DEFAULT_HOMES = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")


class Soc(NamedTuple):
    name: str
    generation: str
    architecture: str
    support: str
    oldest_cann: str


class Cann(NamedTuple):
    home: Path
    version: str


def cmake_folder() -> Path:
    return recipe.source_root().with_name("cmake")


def soc_named(name: str) -> Soc:
    """Raises unless there are kernels for it."""
    name = name.strip()
    lines = (cmake_folder() / "socs.txt").read_text().splitlines()
    for pattern, *facts in (line.split() for line in lines if line and not line.startswith("#")):
        if re.search(pattern, name.lower()):
            soc = Soc(name, *facts)
            if soc.support == "none":
                raise NativeUnavailableError(
                    f"{name} is of generation {soc.generation}, which lacks the unaligned copies and the bf16 that "
                    "the Ascend kernels use. They need A2 or later."
                )
            return soc
    raise NativeUnavailableError(f"{name!r} is not an Ascend chip that pymmperf knows, such as Ascend910B3.")


def soc_of_cards() -> Soc:
    """All cards of a host are alike."""
    npu = getattr(torch, "npu", None)
    if npu is None or not npu.is_available():
        raise NativeUnavailableError("No NPU is available: torch_npu is not imported, or it finds no card.")
    return soc_named(npu.get_device_name(0))  # With no index, this would set up a context on card 0.


def torch_npu_home() -> Path:
    """Without importing it, which needs the driver."""
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        raise NativeUnavailableError("torch_npu is not installed; install the release that matches your torch.")
    return Path(spec.origin).parent


def find_cann(soc: Soc) -> Cann:
    given = os.environ.get("ASCEND_HOME_PATH")
    homes = [Path(home) for home in ([given] if given else _DEFAULT_HOMES)]
    records = [f"{platform.machine()}-linux/ascend_toolkit_install.info", "compiler/version.info"]
    for home in homes:
        for record in filter(os.path.isfile, (home / name for name in records)):
            text = record.read_text(encoding="utf-8-sig", errors="replace")
            if found := re.search(r"^\s*version\s*=\W*?((\d+)\.(\d+)[\w.+-]*)", text, re.IGNORECASE | re.MULTILINE):
                if (int(found[2]), int(found[3])) < tuple(map(int, soc.oldest_cann.split("."))):
                    raise NativeUnavailableError(
                        f"The kernels for {soc.name} need CANN {soc.oldest_cann} or later; {home} is {found[1]}."
                    )
                return Cann(home, found[1])
    raise NativeUnavailableError(
        f"There is no CANN toolkit in {' or '.join(map(str, homes))}: no {records[0]} there gives a version. "
        "Source its set_env.sh, or set ASCEND_HOME_PATH."
    )
