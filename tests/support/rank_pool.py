"""Ranks that stay connected from one test to the next."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch

import pymmperf
from tests.support import rank_process
from tests.support.helpers import ROOT

TEST_TIMEOUT_SECONDS = 600
# Tests leave their gloo groups behind, since taking one down is slow and can hang in older torch. Each has three
# threads, and one of them wakes 100 times a second. So ranks with more threads than this are replaced.
MAX_THREADS = 48
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # An import may then ask for a GPU without spoiling it for forks.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


def import_once(modules):
    """Ranks are forks of one server process, which imports these when the first pool starts."""
    multiprocessing.set_forkserver_preload([rank_process.__name__, "torch._dynamo", *modules])


@cache
def _a_fork_can_use_the_gpu():
    """It cannot once an import has started CUDA's driver."""
    trial = multiprocessing.get_context("forkserver").Process(target=torch.cuda.init)
    trial.start()
    trial.join(rank_process.GPU_GROUP_TIMEOUT.total_seconds())
    trial.kill()
    return trial.exitcode == 0


class RankPool:
    """The ranks start with the first job, and again after one that failed. On the CPU they are paused between jobs."""

    def __init__(self, world_size, folder, device_type="cpu"):
        self.world_size, self.folder, self.device_type = world_size, folder, device_type
        self.ranks, self._watchdog, self._connections, self._logs = [], None, [], []
        self._could_not_connect = False

    def run(self, job, timeout=TEST_TIMEOUT_SECONDS):
        """Calls `job(device)` on every rank. Fails the test with the ranks' output if any raises, dies or hangs."""
        if self._could_not_connect:
            pytest.fail("The ranks did not connect; see the first test that needed them.", pytrace=False)
        try:
            if not self.ranks:
                self._start()
            self._signal(signal.SIGCONT)
            for connection in self._connections:
                connection.send(job)
            threads = self._wait_until_ready(timeout)
        except BaseException:
            self.close()
            raise
        print(self._new_output(), end="")
        if self.device_type == "cpu" and threads > MAX_THREADS:
            self.close()
        elif self.device_type == "cpu":  # NCCL does not poll, and would take a long pause for a hang.
            self._signal(signal.SIGSTOP)

    def close(self):
        for process in filter(None, [self._watchdog, *self.ranks]):
            process.kill()
            process.join()
        for stream in (*self._connections, *self._logs):
            stream.close()
        self.ranks, self._watchdog, self._connections, self._logs = [], None, [], []

    def _start(self):
        pymmperf.active_backend()  # Builds now, so that no rank waits for it inside a collective.
        self._could_not_connect = True
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        with mock.patch.dict(os.environ, _ENVIRONMENT):
            can_fork = self.device_type == "cpu" or _a_fork_can_use_the_gpu()
            forks = multiprocessing.get_context("forkserver")
            context = forks if can_fork else multiprocessing.get_context("spawn")
            for rank in range(self.world_size):
                ours, theirs = context.Pipe()
                self._connections.append(ours)
                self._logs.append((folder / f"{rank}.log").open("w+", errors="replace"))
                arguments = rank, self.world_size, folder, self.device_type, theirs
                process = context.Process(target=rank_process.serve, args=arguments)
                with theirs:
                    process.start()
                self.ranks.append(process)
            watchdog = forks.Process(target=rank_process.kill_with_pytest, args=([rank.pid for rank in self.ranks],))
            watchdog.start()
            self._watchdog = watchdog
        self._wait_until_ready(TEST_TIMEOUT_SECONDS)
        self._could_not_connect = False

    def _wait_until_ready(self, timeout):
        """Returns the largest number of threads that a rank has."""
        deadline, busy, threads = time.monotonic() + timeout, set(self._connections), 0
        exits = {process.sentinel: rank for rank, process in enumerate(self.ranks)}
        while busy:
            ready = wait([*exits, *busy], deadline - time.monotonic())
            if not ready:
                self._fail(f"The ranks did not finish within {timeout} s.")
            if ended := [exits[each] for each in ready if each in exits]:
                self._fail(f"Rank {ended[0]} ended first, with exit code {self.ranks[ended[0]].exitcode}.")
            for connection in ready:
                with suppress(EOFError, ConnectionError):  # The rank has ended, and its exit code is on the way.
                    threads = max(threads, connection.recv())
                    busy.remove(connection)
        return threads

    def _fail(self, cause):
        self._signal(rank_process.PRINT_STACK)
        time.sleep(0.5)  # The other ranks need a moment to print where they are.
        pytest.fail(f"{cause}\n{self._new_output(max_length=20_000)}", pytrace=False)

    def _signal(self, number):
        for process in self.ranks:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def _new_output(self, max_length=sys.maxsize):
        texts = [log.read()[-max_length:] for log in self._logs]
        return "".join(f"rank {rank}:\n{text}\n" for rank, text in enumerate(texts) if text)
