"""`pymmperf selftest`: the checks run in a child process, so that a kernel that crashes or hangs is only a failure."""

import argparse
import math

import torch

from pymmperf.backend import selftest_record
from pymmperf.backend.kernels import OPS, Op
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
    passed = [op for op in OPS if not any(failed in (op, None) for failed in failures.values())]
    outcome = (
        f"The selftest failed on {device}: {'; '.join(failures)}." if failures else f"The selftest passed on {device}."
    )
    if fingerprint is not None:
        try:
            for op in OPS:
                selftest_record.write(fingerprint, op, "passed" if op in passed else "failed")
        except OSError as error:
            raise SelftestError(f"{outcome} That cannot be recorded: {error}. Set PYMMPERF_CACHE_DIR.") from error
        uses = [f"{'the kernels' if op in passed else 'the fallback'} for the {op}" for op in OPS]
        outcome += f' On {device.type}, "auto" now uses {" and ".join(uses)}.'
    if failures:
        raise SelftestError(outcome)
    print(outcome)


def _follow(child: Child, device: torch.device, timeout: float) -> tuple[dict[str, str] | None, dict[str, Op | None]]:
    """Print each step's outcome. Returns the fingerprint, if the device has one, and the op of each failed step.

    A failed build, a crash and a hang have no op: they count against all.
    """
    fingerprint, op = None, None
    failures: dict[str, Op | None] = {}
    limits = {"start": max(timeout, _MIN_START_SECONDS), "build": math.inf}
    step, is_finished = "start", False
    try:
        while not is_finished:
            match child.receive(limits.get(step, timeout)):
                case ["fingerprint", fingerprint]:
                    print(f"{device}: " + ", ".join(f"{key} {value}" for key, value in fingerprint.items()))
                case ["begin", step, op]:
                    pass
                case ["outcome", verdict, detail]:
                    _show(verdict, step, detail)
                    if verdict == "FAILED":
                        failures[step] = op
                case ["finished"]:
                    step, is_finished = "exit", True
        child.wait_for_exit(limits["start"])
    except ChildLostError as lost:
        _show(lost.verdict, step, str(lost))
        failures[f"{step} ({lost.verdict.lower()})"] = None
    return fingerprint, failures


def _show(verdict: str, step: str, detail: str) -> None:
    print(f"{verdict:<8}{step}" + (f": {detail}" if detail else ""), flush=True)
