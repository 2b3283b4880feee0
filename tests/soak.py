"""Thousands of steps of random mixed batches on four gloo ranks. `make soak` runs it; CI runs only a few steps.

Each step trains a model with balanced image and audio encoders, another with DP 2 x CP 2, and a Qwen3-VL with
balanced tokens, and takes a micro-batch from the sample balancer. It fails on a wait beyond the groups' time-out, on
a wrong gradient, on a damaged sample, and on growth in memory, open files or threads after the first quarter.
"""

import argparse
import copy
import gc
import os
import random
import re
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from tests.support import padded_batches, sequence_model, stock_models, toy_model, toy_samples
from tests.support.grid import grid
from tests.support.parallel_reference import step_loss

RANKS, CHECK_EVERY = 4, 10
SAMPLE_OPTIONS = {
    "token_ids": toy_samples.TOKEN_IDS,
    "fill": {"input_ids": toy_samples.PAD, "labels": -1},
    "side": "right",
    "batches_per_step": 2,
    "prefetch": 2,
}
MOST_GROWTH = {"MiB": 8, "Python objects": 2000, "open files": 0, "threads": 0}


class Training:
    """A model under DDP with small buckets, and a copy that one process runs to check it."""

    def __init__(self, model, reference, **tolerances):
        self.model, self.reference, self.tolerances = model, reference, tolerances
        self.wrapped = DistributedDataParallel(model, bucket_cap_mb=0.0005)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.01)

    def finish_step(self, loss, reference_loss=None):
        loss.backward()
        if reference_loss:
            self.reference.load_state_dict(self.model.state_dict())
            self.reference.zero_grad()
            reference_loss(self.reference).backward()
            toy_model.assert_same_gradients(self.model, self.reference, **self.tolerances)
        self.optimizer.step()
        self.optimizer.zero_grad()


def encoder_steps(count):
    model = toy_model.Model()
    pymmperf.balance_encoder(model.image_encoder, toy_model.IMAGE_SPEC)
    pymmperf.balance_encoder(model.audio_encoder, toy_model.AUDIO_SPEC)
    training = Training(model, toy_model.one_process_model())
    for step, batches in enumerate(toy_model.random_steps(RANKS, count)):

        def of_all_ranks(reference, batches=batches):
            return torch.stack([reference(**batch) for batch in batches]).mean()

        training.finish_step(training.wrapped(**batches[dist.get_rank()]), step % CHECK_EVERY == 0 and of_all_ranks)
        yield


def sequence_steps(count):
    mesh, model, choose = grid(2), sequence_model.Model().double(), random.Random(0).choice
    training = Training(model, copy.deepcopy(model))
    for step in range(count):
        mode, order = choose(["sample_mean", "token_mean", "sqrt_weighted"]), choose(["zigzag", "contiguous"])
        batches = [sequence_model.random_micro_batch() for _ in range(mesh.size(0))]
        ids, labels, cu_seqlens = batches[mesh.get_local_rank("outer")]
        denominator = pymmperf.loss_denominator([labels], mode=mode, cu_seqlens=[cu_seqlens])
        loss, _ = training.wrapped(ids, labels, cu_seqlens, mesh["inner"], order, mode=mode, denominator=denominator)

        def of_all_replicas(reference, mode=mode, batches=batches):
            return step_loss(mode, [[reference.samples(*batch)] for batch in batches], True)

        has_labels = any((labels != -100).any() for _, labels, _ in batches)
        training.finish_step(loss, step % CHECK_EVERY == 0 and has_labels and of_all_replicas)
        yield


def token_steps(count):
    model, generator = stock_models.tiny("qwen3_vl"), random.Random(0)
    handle = pymmperf.patch_model(model, balance_tokens=True)
    training = Training(model, stock_models.tiny("qwen3_vl"), tolerance=1e-4, atol=1e-4)

    def sample():
        seed, words = generator.randrange(10**6), 1 + min(int(generator.lognormvariate(2, 1.2)), 100)
        images, videos = generator.choice([0, 0, 1, 3]), generator.choice([0, 0, 0, 1])
        return stock_models.make_batch("qwen3_vl", seed, images, videos, words=words)

    for step in range(count):
        by_rank = [[sample() for _ in range(generator.randint(1, 3))] for _ in range(RANKS)]
        batches = [padded_batches.collate(samples, generator.choice(["left", "right"])) for samples in by_rank]

        def of_all_ranks(reference, batches=batches):
            return torch.stack([reference(**batch).loss for batch in batches]).mean()

        with padded_batches.free_exchanges():
            loss = training.wrapped(**batches[dist.get_rank()]).loss
        training.finish_step(loss, step % CHECK_EVERY == 0 and of_all_ranks)
        yield
    assert handle.calls["balance_tokens"] == count and handle.tokens.total.cuts


def sample_steps(count):
    firsts = range(2 * dist.get_rank(), 2 * RANKS * count, 2 * RANKS)
    loader, seen = (toy_samples.collate([first, first + 1]) for first in firsts), torch.zeros(2 * RANKS * count)
    for batch in pymmperf.balance_samples(loader, **SAMPLE_OPTIONS):
        numbers = batch["number"].flatten().tolist()
        toy_samples.assert_same(batch, toy_samples.collate(numbers))
        seen[numbers] += 1
        yield
    dist.all_reduce(seen)
    assert (seen == 1).all()


def resources():
    gc.collect()
    # Not the resident set, which also falls when the kernel drops pages of libraries or swaps.
    kibibytes = re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", Path("/proc/self/status").read_text())
    return {
        "MiB": round(sum(map(int, kibibytes)) / 1024, 1),
        "Python objects": len(gc.get_objects()),
        "open files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def soak(count):
    """This rank's resources after a quarter of the steps, and after nine tenths, while the loader is still running."""
    found = []
    parts = encoder_steps(count), sequence_steps(count), token_steps(count), sample_steps(count)
    for step, _ in enumerate(zip(*parts, strict=True)):
        if step in (count // 4, count * 9 // 10):
            found.append(resources())
    return found


def run_rank(rank, count, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), RANKS, rank)
    pymmperf.set_backend("python" if rank == 1 else "native")
    early, late = soak(count)
    print(f"rank {rank}: " + ", ".join(f"{name} {early[name]} -> {late[name]}" for name in early), flush=True)
    assert all(late[name] - early[name] <= most for name, most in MOST_GROWTH.items())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.spawn(run_rank, (steps, store), RANKS)
    print(f"{steps} steps passed")
