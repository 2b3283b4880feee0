"""Runs many test cases in one launch of gloo ranks: `python -m tests.ranks MODULE RANK WORLD_SIZE FOLDER`."""

import importlib
import json
import os
import subprocess
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import pymmperf
from tests.helpers import ROOT

GROUP_TIMEOUT = timedelta(seconds=90)
LAUNCH_TIMEOUT_SECONDS = 900


def list_cases(module):
    return [name for name in vars(module) if name.startswith("case_")]


class Launch:
    """Runs every `case_*` function of `module` on every rank."""

    def __init__(self, module, world_size, folder):
        pymmperf.active_backend()  # Builds now, so that no rank waits for it inside a collective.
        self.folder, self.world_size = folder, world_size
        processes = []
        for rank in range(world_size):
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, "-m", __name__, module.__name__, str(rank), str(world_size), str(folder)]
                processes.append(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT))
        deadline = time.monotonic() + LAUNCH_TIMEOUT_SECONDS
        try:
            while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
                if any(codes):
                    break
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()

    def assert_passed(self, case):
        for rank in range(self.world_size):
            path = self.folder / f"{rank}.json"
            passed = json.loads(path.read_text()) if path.exists() else []
            assert case in passed, "\n".join(log.read_text()[-4000:] for log in sorted(self.folder.glob("*.log")))


def main(module_name, rank, world_size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", GROUP_TIMEOUT, int(world_size), int(rank))
    module, passed = importlib.import_module(module_name), []
    for name in list_cases(module):
        torch.manual_seed(0)
        try:
            with pymmperf.use_backend("native"):
                getattr(module, name)()
        except BaseException:
            # The ranks are out of step now, so later cases would mean nothing.
            print(f"{name} failed on rank {rank}:\n{traceback.format_exc()}", flush=True)
            os._exit(1)
        passed.append(name)
        Path(folder, f"{rank}.json").write_text(json.dumps(passed))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
