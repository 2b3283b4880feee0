"""When a rank dies or freezes, the others raise rather than wait for ever."""

import multiprocessing
import os
import signal
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from tests import soak
from tests.support import toy_model
from tests.support.helpers import run_python
from tests.support.ranks import on_ranks

RANKS, VICTIM, RAISED = 3, 1, 7
# A frozen rank closes no socket, so only a time-out shows it. A group of ours that had not inherited this one would
# wait for half an hour.
TIMEOUT, PATIENCE_SECONDS = timedelta(seconds=5), 120
FATES = [(signal.SIGKILL, "forward"), (signal.SIGKILL, "backward"), (signal.SIGSTOP, "backward")]


def run_rank(rank, store, start, fate, moment):
    start.wait()
    dist.init_process_group("gloo", f"file://{store}", TIMEOUT, RANKS, rank)
    model = toy_model.Model()
    pymmperf.balance_encoder(model.image_encoder, toy_model.IMAGE_SPEC)
    pymmperf.balance_encoder(model.audio_encoder, toy_model.AUDIO_SPEC)
    wrapped, batch = DistributedDataParallel(model), toy_model.make_batch(0, [(1, 4, 4)] * 3 * (rank == 0), [6])
    wrapped(**batch).backward()
    if rank == VICTIM:
        block = model.image_encoder.block if moment == "forward" else model.decoder.block
        register = block.register_forward_pre_hook if moment == "forward" else block.register_full_backward_pre_hook
        register(lambda *_: os.kill(os.getpid(), fate))
    try:
        wrapped(**batch).backward()
    except RuntimeError:
        os._exit(RAISED)
    os._exit(0)


def main():
    """Forks before any thread has started."""
    fork = multiprocessing.get_context("fork")
    pymmperf.active_backend()
    for fate, moment in FATES:
        with tempfile.TemporaryDirectory() as folder:
            arguments = f"{folder}/store", fork.Barrier(RANKS), fate, moment
            ranks = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(RANKS)]
            for rank in ranks:
                rank.start()
            survivors = ranks[:VICTIM] + ranks[VICTIM + 1 :]
            for rank in survivors:
                rank.join(PATIENCE_SECONDS)
            print(fate.name, moment, [rank.exitcode for rank in survivors], flush=True)
            for rank in ranks:
                rank.kill()


def test_the_peers_of_a_lost_rank_raise():
    printed = run_python("-m", __name__, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", PYMMPERF_BACKEND="native").stdout
    outcomes = [line for line in printed.splitlines() if line.startswith("SIG")]
    assert outcomes == [f"{fate.name} {moment} {[RAISED] * 2}" for fate, moment in FATES]


@on_ranks(4)
def test_the_first_steps_of_the_soak():
    assert len(soak.soak(4)) == 2


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
