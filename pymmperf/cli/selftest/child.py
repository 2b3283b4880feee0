"""The selftest's child process: it builds, runs each check, and tells its parent before and after."""

import faulthandler
import json
import os
from collections.abc import Callable, Iterator

import torch

from pymmperf.backend import accelerators, flag
from pymmperf.backend.kernels import OPS, Op
from pymmperf.backend.library import NativeUnavailableError
from pymmperf.cli.devices import chosen_device
from pymmperf.cli.selftest import device_checks, loss_checks, segment_checks
from pymmperf.cli.selftest.device_under_test import Check, DeviceUnderTest, MismatchError, NotApplicableError


def checks_of(op: Op, dut: DeviceUnderTest) -> Iterator[Check]:
    yield from (segment_checks if op == "segments" else loss_checks).checks(dut)
    yield from device_checks.checks(op, dut)


def outcome(check: Callable[[], None]) -> tuple[str, str]:
    """A verdict, and what there is to say about it."""
    torch.default_generator.manual_seed(0)
    try:
        check()
    except NotApplicableError as reason:
        return "skipped", str(reason)
    except MismatchError as error:
        return "FAILED", str(error)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"
    return "ok", ""


def main(device_name: str, pipe: int) -> None:
    faulthandler.enable()
    os.set_inheritable(pipe, False)
    with open(pipe, "w", buffering=1) as parent:

        def send(*message: object) -> None:
            print(json.dumps(message), file=parent)

        try:
            _run(device_name, send)
        except NativeUnavailableError as error:
            send("outcome", "FAILED", str(error))
        send("finished")


def _run(device_name: str, send: Callable[..., None]) -> None:
    device, fingerprint = chosen_device(device_name), {}
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
        fingerprint = accelerators.accelerator(device).fingerprint(device)
        send("fingerprint", fingerprint)
    send("begin", "build", None)
    kernels = flag.device_kernels("native", device, OPS[0])  # "native" gives every op the same kernels.
    assert kernels is not None
    send("outcome", "ok", "")
    for op in OPS:
        for name, check in checks_of(op, DeviceUnderTest(device, kernels, is_simulated="simulated" in fingerprint)):
            send("begin", name, op)
            send("outcome", *outcome(check))
