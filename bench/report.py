"""The printed table and the result file."""

import contextlib
import json
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import pymmperf

FORMAT_VERSION = 1
_PEERS = ("liger-kernel", "cut-cross-entropy", "quack-kernels", "trl")
_OTHER_PACKAGES = ("numpy", "transformers", "torch-npu", "triton", *_PEERS)


def _cpu() -> dict[str, Any]:
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return {
        "type": "cpu",
        "name": capabilities.get("cpu_name") or platform.processor(),
        "machine": platform.machine(),
        "instruction_set": torch.ops.pymmperf_native.instruction_set(),
        "threads": torch.get_num_threads(),
    }


def environment(card: dict[str, Any] | None = None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "pymmperf": pymmperf.__version__, "torch": str(torch.__version__)}
    for package in _OTHER_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    date = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"date": date, "device": card or _cpu(), "versions": versions}


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def table(result: dict[str, Any]) -> str:
    lines = [result["name"], f"  {'':<34}{'median':>10}{'ratio':>8}  {'quartiles':<14}{'peak MiB':>9}"]
    for row in result["contenders"]:
        quartiles = "baseline" if row["name"] == result["baseline"] else "{:.2f}-{:.2f}".format(*row["ratio_quartiles"])
        lines.append(
            f"  {row['name']:<34}{duration(row['median_seconds']):>10}{row['ratio_to_baseline']:>8.2f}  "
            f"{quartiles:<14}{row['peak_bytes'] / 2**20:>9.0f}"
        )
    lines += [f"  {name}: {value}" for name, value in result["facts"].items()]
    return "\n".join(lines) + "\n"


def write(path: Path, header: dict[str, Any], results: list[dict[str, Any]]) -> None:
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **header, "cases": results}, indent=1) + "\n")
