"""Train a miniature Qwen2.5-VL-3B on two CPU ranks with DDP: stock, and with `patch_model(balance_tokens=True)`.

    python examples/train_vlm.py

Nothing is downloaded. Encoder, decoder and head have about the real model's shares of the work, and the batches are
drawn at random and padded. The variants start from the same weights and take turns on the same batches, so a busy
machine slows all of them alike. `Variant.__init__` and `Variant.step` are all that a real job needs.
"""

import argparse
import copy
import json
import os
import sys
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import pymmperf
from pymmperf._utils.peak_memory import PeakMemory

sys.path.append(str(Path(__file__).resolve().parents[1]))  # The model and the samples are the benchmark's.
from bench.image_sizes import synthetic_sizes
from bench.tokens import job
from bench.tokens.work import StockWork

RANKS, MICRO_BATCH = 2, 4

# name: (back end, options of patch_model, or None for the stock model)
VARIANTS: dict[str, tuple[str, dict[str, bool] | None]] = {
    "stock": ("python", None),
    "native": ("native", {"balance_tokens": True}),
    "python": ("python", {"balance_tokens": True}),
    "native, no balance_tokens": ("native", {}),
}


class Variant:
    def __init__(self, model: Any, backend: str, patch_options: dict[str, bool] | None, may_skip_encoder: bool) -> None:
        if patch_options is not None:
            pymmperf.patch_model(model, **patch_options)
        self.backend = backend
        find_unused = patch_options is None and may_skip_encoder
        self.model = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.peak_bytes = 0
        self.patches = self._count_rows(model.model.visual.patch_embed)
        self.tokens = self._count_rows(model.model.language_model.layers[0].mlp)

    def _count_rows(self, module: torch.nn.Module) -> Counter[int]:
        """How many rows the module really computes, by step."""
        rows: Counter[int] = Counter()
        module.register_forward_pre_hook(lambda _, x: rows.update({len(self.losses): x[0].shape[:-1].numel()}))
        return rows

    def step(self, batch: dict[str, torch.Tensor]) -> None:
        with pymmperf.use_backend(self.backend):
            loss = self.model(**batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())

    def timed_step(self, batch: dict[str, torch.Tensor]) -> None:
        dist.barrier()
        start = time.perf_counter()
        self.step(batch)
        dist.barrier()
        self.seconds.append(time.perf_counter() - start)


def summarise(variant: Variant, timed: range) -> dict[str, Any]:
    by_rank: list[Any] = [None] * RANKS
    rows = [[counts[step] for step in timed] for counts in (variant.patches, variant.tokens)]
    dist.all_gather_object(by_rank, (variant.losses, *rows, variant.peak_bytes))
    losses, patches, tokens, peaks = map(np.array, zip(*by_rank, strict=True))
    return {
        "losses": losses.mean(0).tolist(),
        "step_seconds": float(np.mean(variant.seconds)),
        "peak_bytes": int(peaks.max()),
        "patches_by_rank": patches.tolist(),
        "busiest_over_mean": float(patches.max(0).sum() / patches.mean(0).sum()),
        "tokens_by_rank": tokens.tolist(),
    }


def report(results: dict[str, dict[str, Any]], shares: dict[str, float], real_tokens: np.ndarray) -> None:
    print("\nShares of the useful work:", ", ".join(f"{part} {share:.0%}" for part, share in shares.items()))
    print(
        "\nTokens in the decoder in the last timed steps, rank 0/rank 1, and the busier rank over the mean real tokens:"
    )
    rows = {"(without padding)": real_tokens} | {name: np.array(x["tokens_by_rank"]) for name, x in results.items()}
    for name, tokens in rows.items():
        steps = " ".join(f"{a:>4}/{b:<4}" for a, b in tokens.T[-8:])
        print(f"{name:<26}{steps}  {tokens.max(0).sum() / real_tokens.mean(0).sum():.2f}")
    print(f"\n{'':<26}{'first loss':>11}{'last loss':>11}{'s/step':>8}{'speed-up':>10}{'peak MiB':>10}")
    for name, result in results.items():
        speed_up = results["stock"]["step_seconds"] / result["step_seconds"]
        print(
            f"{name:<26}{result['losses'][0]:>11.5f}{result['losses'][-1]:>11.5f}{result['step_seconds']:>8.2f}"
            f"{speed_up:>9.2f}x{result['peak_bytes'] / 2**20:>10.0f}"
        )
    print('"native" and "python" are patch_model(model, balance_tokens=True) on the two back ends.')
    print("Peak MiB is what a step adds to the resting process (weights and DDP buckets), on the fuller rank.")


def train(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), RANKS, rank)
    # The first step warms up. The last measures memory, which would disturb a timing.
    timed = range(1, options.steps + 1)
    samples = job.draw_samples((options.steps + 2) * RANKS * MICRO_BATCH, synthetic_sizes())
    steps = job.as_drawn(samples, RANKS, MICRO_BATCH)
    initial, may_skip = job.make_model("3B"), job.may_skip_encoder(steps)
    variants = {name: Variant(copy.deepcopy(initial), *settings, may_skip) for name, settings in VARIANTS.items()}

    for step, batches in enumerate(tqdm(steps, desc="steps", disable=rank != 0)):
        batch = job.collate(batches[rank])
        for variant in variants.values():
            if step == 0:
                variant.step(batch)
            elif step in timed:
                variant.timed_step(batch)
            else:
                with PeakMemory() as memory:
                    variant.step(batch)
                variant.peak_bytes = memory.rise

    results = {name: summarise(variant, timed) for name, variant in variants.items()}
    dist.destroy_process_group()
    if rank == 0:
        useful = StockWork(initial).useful(samples)
        shares = {part: work / sum(useful) for part, work in useful._asdict().items()}
        real_tokens = [[sum(sample.length for sample in batch) for batch in steps[step]] for step in timed]
        report(results, shares, np.array(real_tokens).T)
        if options.output:
            options.output.write_text(json.dumps({"format_version": 1, "shares": shares, "variants": results}) + "\n")
        for name, result in results.items():
            np.testing.assert_allclose(result["losses"], results["stock"]["losses"], rtol=1e-5, err_msg=name)
        print("\nEvery variant's loss equals the stock model's at every step, to 1e-5.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=8, help="timed steps of each variant (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    with pymmperf.use_backend("native"):
        pymmperf.active_backend()  # Compiles once, before the ranks start.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store", options), RANKS, start_method="fork")


if __name__ == "__main__":
    main()
