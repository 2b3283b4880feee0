"""Tests that run on several ranks. All selected tests of one kind and world size share a launch, which is slow."""

import faulthandler
import importlib
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pymmperf
from tests.support import older_torch
from tests.support.helpers import ROOT

GROUP_TIMEOUT = timedelta(seconds=90)
GPU_GROUP_TIMEOUT = timedelta(seconds=40)
LAUNCH_TIMEOUT_SECONDS = 900
# Every gloo group has three threads, and one wakes 100 times a second. A few hundred groups keep a core busy.
_MOST_THREADS = 48
# NCCL refuses two ranks on one GPU, unless it takes them for separate hosts. These then talk over loopback.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def on_ranks(*world_sizes, device=False):
    """Turns a function without arguments into a test that every rank runs over gloo, for each of these world sizes.

    With `device`, the function is given its rank's GPU, and the group is NCCL's; without a GPU, the CPU and gloo.
    PYMMPERF_TEST_GPU_BACKEND=gloo keeps the tensors on the GPU where NCCL cannot start.
    """

    def decorate(function):
        @pytest.mark.parametrize("world_size", world_sizes)
        def test(launch, world_size):
            launch(world_size, device).assert_passed(test.case)

        test.case, test.run, test.takes_device = f"{function.__module__}:{function.__name__}", function, device
        return test

    return decorate


@contextmanager
def counted_collectives():
    """Counts this rank's calls of torch.distributed's collectives, by kind."""
    counts = Counter()
    with pytest.MonkeyPatch.context() as patch:
        for name in dir(dist):
            kinds = ("all_gather", "all_to_all", "all_reduce", "reduce", "broadcast", "barrier", "send", "isend")
            if (kind := next((kind for kind in kinds if name.startswith(kind)), None)) and name != "reduce_op":

                def counted(*args, stock=getattr(dist, name), kind=kind, **kwargs):  # noqa: B008
                    counts[kind] += 1
                    return stock(*args, **kwargs)

                patch.setattr(dist, name, counted)
        yield counts


class Launch:
    """Runs the `cases`, each "module:function", on every rank."""

    def __init__(self, cases, world_size, folder, device_type="cpu"):
        pymmperf.active_backend()  # Builds now, so that no rank waits for it inside a collective.
        command = [sys.executable, "-m", __name__, str(world_size), str(folder), device_type, *cases]
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "NCCL_SOCKET_IFNAME": "lo",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # An import may then ask for a GPU without spoiling it for forks.
        }
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        self.failures = json.loads((folder / "failures.json").read_text())

    def assert_passed(self, case):
        if self.failures[case] is not None:
            pytest.fail(self.failures[case], pytrace=False)


def take_gpu(rank, world_size):
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if torch.cuda.device_count() < world_size:
        os.environ.update(_AS_SEPARATE_HOSTS, NCCL_HOSTID=f"rank-{rank}")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles anew for every length.
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def in_step_with_all_ranks(device):
    if device.type == "cpu":
        yield
        dist.barrier()
        return
    # NCCL's time-out does not show where Python waits, and does not cover setting up a communicator.
    faulthandler.dump_traceback_later(GPU_GROUP_TIMEOUT.total_seconds() - 2, exit=True)
    yield
    dist.all_reduce(torch.zeros(1, device=device))
    torch.cuda.synchronize()  # A kernel's fault must not be blamed on the next test.
    faulthandler.cancel_dump_traceback_later()


def any_rank_has_too_many_threads():
    threads = torch.tensor(len(list(Path("/proc/self/task").glob("*"))))
    dist.all_reduce(threads, dist.ReduceOp.MAX)
    return threads > _MOST_THREADS


def run_tests(names, rank, world_size, folder, device_type):
    device, backend, timeout = torch.device("cpu"), "gloo", GROUP_TIMEOUT
    if device_type == "cuda":
        device, timeout = take_gpu(rank, world_size), GPU_GROUP_TIMEOUT
        backend = os.environ.get("PYMMPERF_TEST_GPU_BACKEND", "nccl")
    tests = {name: pkgutil.resolve_name(name) for name in names}
    with in_step_with_all_ranks(device):
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size, rank)
    (folder / "connected").touch()
    for name, test in tests.items():
        start = time.monotonic()
        torch.manual_seed(0)
        with in_step_with_all_ranks(device), pymmperf.use_backend("native"):
            test.run(device) if test.takes_device else test.run()
        with open(folder / f"{rank}.passed", "a") as passed:
            print(name, f"{time.monotonic() - start:.1f} s", file=passed)
        if device_type == "cpu" and any_rank_has_too_many_threads():
            break
    # Taking down groups is slow, can hang in older torch, and tests nothing of ours. So the launch kills the ranks.
    (folder / f"{rank}.done").touch()
    time.sleep(LAUNCH_TIMEOUT_SECONDS)


def run_rank(names, rank, world_size, folder, device_type):
    with open(folder / f"{rank}.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()
    try:
        run_tests(names, rank, world_size, folder, device_type)
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
        os._exit(1)  # An orderly exit could wait for a collective that the other ranks never join.


def run_on_new_ranks(context, names, world_size, folder, device_type):
    """How many passed on every rank, and whether the ranks then stopped of their own accord."""
    folder.mkdir()
    records = [folder / f"{rank}.passed" for rank in range(world_size)]
    for record in records:
        record.touch()
    ranks = [
        context.Process(target=run_rank, args=(names, rank, world_size, folder, device_type))
        for rank in range(world_size)
    ]
    deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
    try:
        for rank in ranks:
            rank.start()
        while not (is_done := len(list(folder.glob("*.done"))) == world_size) and time.monotonic() < deadline:
            if not all(rank.is_alive() for rank in ranks):
                time.sleep(0.5)  # For the other ranks' tracebacks.
                break
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
    return min(len(record.read_text().splitlines()) for record in records), is_done


def a_fork_can_use_the_gpu():
    """Not once an import has started CUDA's driver."""
    trial = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    trial.start()
    trial.join(GPU_GROUP_TIMEOUT.total_seconds())
    trial.kill()
    return trial.exitcode == 0


def main(world_size, folder, device_type, names):
    """Imports once and then forks, which is safe while no thread has started. New ranks go on where others end."""
    for name in names:
        pkgutil.resolve_name(name)
    importlib.import_module("torch._dynamo")
    if older_torch.IS_2_7 and device_type == "cpu":
        older_torch.make_gloo_average()
    context = multiprocessing.get_context("fork" if device_type == "cpu" or a_fork_can_use_the_gpu() else "spawn")
    failures, log_length = {}, 2500 if device_type == "cpu" else 20_000
    while left := [name for name in names if name not in failures]:
        attempt = folder / f"from-{len(failures)}"
        passed, ended_well = run_on_new_ranks(context, left, world_size, attempt, device_type)
        failures |= dict.fromkeys(left[:passed])
        if passed < len(left) and not (passed and ended_well):
            logs = [f"rank {log.stem}:\n{log.read_text()[-log_length:]}" for log in sorted(attempt.glob("*.log"))]
            failures[left[passed]] = "\n".join(logs)
            if not (attempt / "connected").exists():
                failures |= dict.fromkeys(left[1:], f"The ranks did not connect; see {left[0]}.")
    (folder / "failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
