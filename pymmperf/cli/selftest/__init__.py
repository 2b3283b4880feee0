"""`pymmperf selftest`: the checks run in a child process, so that a kernel that crashes or hangs is only a failure."""

import argparse
import math

import torch

from pymmperf.backend import selftest_record
from pymmperf.cli.devices import chosen_device
from pymmperf.cli.selftest.subprocess_runner import Child, ChildLostError

# Importing torch from a network disk and opening a card are slow, however quick the checks are.
_MIN_START_SECONDS = 300.0


class SelftestError(RuntimeError):
    """The message names the checks that did not pass."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, npu, npu:1 and so on (default: an accelerator, else cpu)")
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="S", help="seconds that one check may take (default: %(default)s)"
    )


def run(options: argparse.Namespace) -> None:
    """Compare every kernel with the fallback. "auto" uses an accelerator's kernels once they have passed."""
    if not 0 < options.timeout < math.inf:
        raise ValueError(f"--timeout must be a positive number of seconds, got {options.timeout}")
    device = chosen_device(options.device)
    with Child(device) as child:
        fingerprint, failures = _follow(child, device, options.timeout)
    if failures:
        consequence = ""
        if fingerprint is not None:
            if selftest_record.is_granted(fingerprint):
                selftest_record.revoke(fingerprint)
            consequence = f' "auto" uses the fallback on {device.type}.'
        raise SelftestError(f"The selftest failed on {device}: {'; '.join(failures)}.{consequence}")
    print(f"The selftest passed on {device}.")
    if fingerprint is not None:
        try:
            record = selftest_record.grant(fingerprint)
        except OSError as error:
            raise SelftestError(f"The pass cannot be recorded: {error}. Set PYMMPERF_CACHE_DIR.") from error
        print(f'"auto" now uses the {device.type} kernels. The record is {record}')


def _follow(child: Child, device: torch.device, timeout: float) -> tuple[dict[str, str] | None, list[str]]:
    """Print each step's outcome. Returns the fingerprint, if the device has one, and the steps that failed."""
    fingerprint, failures = None, []
    limits = {"start": max(timeout, _MIN_START_SECONDS), "build": math.inf}
    step, is_finished = "start", False
    try:
        while not is_finished:
            match child.receive(limits.get(step, timeout)):
                case ["fingerprint", fingerprint]:
                    print(f"{device}: " + ", ".join(f"{key} {value}" for key, value in fingerprint.items()))
                case ["begin", step]:
                    pass
                case ["outcome", verdict, detail]:
                    _show(verdict, step, detail)
                    if verdict == "FAILED":
                        failures.append(step)
                case ["finished"]:
                    step, is_finished = "exit", True
        child.wait_for_exit(limits["start"])
    except ChildLostError as lost:
        _show(lost.verdict, step, str(lost))
        failures.append(f"{step} ({lost.verdict.lower()})")
    return fingerprint, failures


def _show(verdict: str, step: str, detail: str) -> None:
    print(f"{verdict:<8}{step}" + (f": {detail}" if detail else ""), flush=True)
