"""Tests that run on gloo ranks. All selected tests of one world size share a launch, since starting ranks is slow."""

import importlib
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pymmperf
from tests import older_torch
from tests.helpers import ROOT

GROUP_TIMEOUT = timedelta(seconds=90)
LAUNCH_TIMEOUT_SECONDS = 900


def on_ranks(*world_sizes):
    """Turns a function without arguments into a test that every rank runs, for each of these world sizes."""

    def decorate(function):
        @pytest.mark.parametrize("world_size", world_sizes)
        def test(launch, world_size):
            launch(world_size).assert_passed(test.case)

        test.case, test.run = f"{function.__module__}:{function.__name__}", function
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

    def __init__(self, cases, world_size, folder):
        pymmperf.active_backend()  # Builds now, so that no rank waits for it inside a collective.
        command = [sys.executable, "-m", __name__, str(world_size), str(folder), *cases]
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        self.failures = json.loads((folder / "failures.json").read_text())

    def assert_passed(self, case):
        if self.failures[case] is not None:
            pytest.fail(self.failures[case], pytrace=False)


def run_rank(tests, rank, world_size, folder):
    with open(folder / f"{rank}.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    dist.init_process_group("gloo", f"file://{folder}/store", GROUP_TIMEOUT, world_size, rank)
    for name, test in tests.items():
        start = time.monotonic()
        torch.manual_seed(0)
        with pymmperf.use_backend("native"):
            test.run()
        dist.barrier()
        with open(folder / f"{rank}.passed", "a") as passed:
            print(name, f"{time.monotonic() - start:.1f} s", file=passed)
    dist.destroy_process_group()


def run_until_one_fails(tests, world_size, folder):
    """How many passed on every rank."""
    folder.mkdir()
    records = [folder / f"{rank}.passed" for rank in range(world_size)]
    for record in records:
        record.touch()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(tests, rank, world_size, folder)) for rank in range(world_size)]
    deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
    try:
        for rank in ranks:
            rank.start()
        while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
    return min(len(record.read_text().splitlines()) for record in records)


def main(world_size, folder, names):
    """Imports once and then forks, which is safe while no thread has started. After a failure, new ranks go on."""
    tests = {name: pkgutil.resolve_name(name) for name in names}
    importlib.import_module("torch._dynamo")
    if older_torch.IS_2_7:
        older_torch.make_gloo_average()
    failures = {}
    while left := [name for name in names if name not in failures]:
        attempt = folder / f"from-{len(failures)}"
        passed = run_until_one_fails({name: tests[name] for name in left}, world_size, attempt)
        failures |= dict.fromkeys(left[:passed])
        if passed < len(left):
            logs = [f"rank {log.stem}:\n{log.read_text()[-2500:]}" for log in sorted(attempt.glob("*.log"))]
            failures[left[passed]] = "\n".join(logs)
    (folder / "failures.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
