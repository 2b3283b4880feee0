"""Starting the selftest's child process, and noticing when it dies or stops answering."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

import torch

# The child takes our search path, so that it tests the same copy of the package whatever the working directory.
_SCRIPT = """
import sys
sys.path[:] = sys.argv[3:]
from pymmperf.cli.selftest.child import main
main(sys.argv[1], int(sys.argv[2]))
"""
_POLL_SECONDS = 0.2
_DYING_SECONDS = 10.0


class ChildLostError(Exception):
    def __init__(self, verdict: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict = verdict


class Child:
    """Its messages are lines of JSON in a pipe of their own, since drivers write to the standard streams."""

    def __init__(self, device: torch.device) -> None:
        self._pipe, writer = os.pipe()
        self._unread = b""
        command = [sys.executable, "-c", _SCRIPT, str(device), str(writer), *map(os.path.abspath, sys.path)]
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[writer])
        finally:
            os.close(writer)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._pipe)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver may never die.
            self._process.wait(_DYING_SECONDS)

    def receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while b"\n" not in self._unread:
            # The end of the pipe is not enough: a helper that the child forked may hold it open.
            has_ended = self._process.poll() is not None
            if select.select([self._pipe], [], [], 0 if has_ended else _POLL_SECONDS)[0]:
                data = os.read(self._pipe, 1 << 16)
                self._unread += data
                has_ended = not data
            if has_ended:
                self.wait_for_exit(_DYING_SECONDS)
                raise ChildLostError("CRASHED", "the process ended early")
            if b"\n" not in self._unread and time.monotonic() > deadline:
                raise ChildLostError("HUNG", f"no result after {seconds:g} s; --timeout sets the limit")
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def wait_for_exit(self, seconds: float) -> None:
        try:
            status = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise ChildLostError("HUNG", f"the process did not end within {seconds:g} s") from None
        if status < 0:
            raise ChildLostError("CRASHED", f"the process was ended by signal {-status} ({signal.strsignal(-status)})")
        if status > 0:
            raise ChildLostError("CRASHED", f"the process exited with status {status}")
