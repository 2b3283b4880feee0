"""What runs in each process of a pool of ranks. The other side is in `rank_pool.py`."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import pymmperf
from tests.support import older_torch
from tests.support.helpers import ROOT

GROUP_TIMEOUT = timedelta(seconds=90)
GPU_GROUP_TIMEOUT = timedelta(seconds=40)
PRINT_STACK = signal.SIGUSR1
# NCCL refuses two ranks on one GPU, unless it takes them for separate hosts. These then talk over loopback.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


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
    torch.cuda.synchronize()  # A kernel's error must not be blamed on the next test.
    faulthandler.cancel_dump_traceback_later()


def connect(rank, world_size, folder, device_type):
    device, backend, timeout = torch.device("cpu"), "gloo", GROUP_TIMEOUT
    if device_type == "cuda":
        device, timeout = take_gpu(rank, world_size), GPU_GROUP_TIMEOUT
        backend = os.environ.get("PYMMPERF_TEST_GPU_BACKEND", "nccl")
    elif older_torch.IS_2_7:
        older_torch.make_gloo_average()
    with in_step_with_all_ranks(device):
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world_size, rank)
    return device


def serve(rank, world_size, folder, device_type, connection):
    """Calls each job with this rank's device. It sends its number of threads whenever it is ready for the next."""
    with open(folder / f"{rank}.log", "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(PRINT_STACK, all_threads=False)
    multiprocessing.set_start_method(None, force=True)  # A test's DataLoader starts workers as a user's would.
    os.chdir(ROOT)
    try:
        device = connect(rank, world_size, folder, device_type)
        while True:
            connection.send(len(list(Path("/proc/self/task").glob("*"))))
            job = connection.recv()
            torch.manual_seed(0)
            with in_step_with_all_ranks(device), pymmperf.use_backend("native"):
                job(device)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # An orderly exit could wait for a collective that the other ranks never join.


def kill_with_pytest(pids):
    """A rank that is paused, or waits in a collective, cannot notice by itself that pytest has been killed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    multiprocessing.parent_process().join()
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
