"""Train a small Qwen2.5-VL on two CPU ranks with DDP: stock, and patched on each back end.

    python examples/train_vlm.py

Nothing is downloaded. The variants start from the same weights and take turns on the same batches, so a busy
machine slows all of them alike. `Variant.__init__` and `Variant.step` are all that a real job needs.
"""

import argparse
import copy
import json
import math
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

import pymmperf
from pymmperf._utils.peak_memory import PeakMemory

RANKS, TOKENS, IMAGES_PER_RANK, MASKED_SHARE = 2, 256, 3, 0.7

# name: (back end, options of patch_model, or None for the stock model)
VARIANTS: dict[str, tuple[str, dict[str, bool] | None]] = {
    "stock": ("python", None),
    "python": ("python", {}),
    "native": ("native", {}),
    "native, balancing only": ("native", {"fuse_loss": False}),
    "native, fused loss only": ("native", {"balance_encoder": False}),
}


def small_config() -> Qwen2_5_VLConfig:
    """The real vocabulary, patch size and attention windows, on narrow layers."""
    return Qwen2_5_VLConfig(
        text_config={
            "vocab_size": 151_936,
            "hidden_size": 128,
            "intermediate_size": 2048,
            "num_hidden_layers": 12,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "use_cache": False,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
        },
        vision_config={
            "depth": 8,
            "hidden_size": 256,
            "intermediate_size": 768,
            "num_heads": 4,
            "out_hidden_size": 128,
            "fullatt_block_indexes": [3, 7],
        },
        tie_word_embeddings=True,
    )


def make_batch(
    config: Qwen2_5_VLConfig, step: int, rank: int, cells: np.ndarray | None = None
) -> dict[str, torch.Tensor]:
    """One packed sample: a masked prompt that holds images, then an answer.

    `cells` has each image's height and width in tokens. By default they are log-normal.
    """
    random, prompt = np.random.default_rng([step, rank]), round(MASKED_SHARE * TOKENS)
    while cells is None or cells.prod(1).sum() + IMAGES_PER_RANK >= prompt:
        sides = random.lognormal(math.log(5), 0.5, (IMAGES_PER_RANK, 1)) * random.uniform(
            0.8, 1.25, (IMAGES_PER_RANK, 2)
        )
        cells = sides.round().clip(min=1).astype(np.int64)
    ids = torch.from_numpy(random.zipf(1.2, TOKENS) % 150_000)  # Word-like frequencies, so there is something to learn.
    start = 1
    for image_tokens in cells.prod(1).tolist():
        ids[start : start + image_tokens] = config.image_token_id
        start += image_tokens + 1
    vision = config.vision_config
    grid = torch.from_numpy(np.column_stack([np.ones(len(cells), np.int64), cells * vision.spatial_merge_size]))
    pixels_shape = int(grid.prod(1).sum()), vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": ids[None],
        "mm_token_type_ids": (ids == config.image_token_id).int()[None],
        "labels": ids.masked_fill(torch.arange(TOKENS) < prompt, -100)[None],
        "pixel_values": torch.from_numpy(random.standard_normal(pixels_shape, dtype=np.float32)),
        "image_grid_thw": grid,
    }


class Variant:
    def __init__(self, model: Any, backend: str, patch_options: dict[str, bool] | None) -> None:
        if patch_options is not None:
            pymmperf.patch_model(model, **patch_options)
        self.backend = backend
        self.model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.patches: list[int] = []
        self.peak_bytes = 0
        model.model.visual.patch_embed.register_forward_pre_hook(lambda _, inputs: self.patches.append(len(inputs[0])))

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


def arithmetic_shares(model: Any, patches: float) -> dict[str, float]:
    """Of the stock step's multiply-adds in linear layers; attention adds a little to encoder and decoder."""

    def weights(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() > 1)

    visual = model.model.visual
    work = {
        "encoder": patches * (weights(visual) - weights(visual.merger) * (1 - 1 / visual.spatial_merge_unit)),
        "decoder": TOKENS * weights(model.model.language_model.layers),
        "head": TOKENS * weights(model.lm_head),
    }
    return {part: amount / sum(work.values()) for part, amount in work.items()}


def summarise(variant: Variant, timed: slice) -> dict[str, Any]:
    by_rank: list[Any] = [None] * RANKS
    dist.all_gather_object(by_rank, (variant.losses, variant.patches[timed], variant.peak_bytes))
    losses, patches, peaks = map(np.array, zip(*by_rank, strict=True))
    return {
        "losses": losses.mean(0).tolist(),
        "step_seconds": float(np.mean(variant.seconds)),
        "peak_bytes": int(peaks.max()),
        "patches_by_rank": patches.tolist(),
        "busiest_over_mean": float(patches.max(0).sum() / patches.mean(0).sum()),
    }


def report(results: dict[str, dict[str, Any]], shares: dict[str, float]) -> None:
    print(
        "\nShares of the stock step's arithmetic:", ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
    )
    print(f"\n{'':<25}{'first loss':>11}{'last loss':>11}{'s/step':>8}{'speed-up':>10}{'peak MiB':>10}")
    for name, result in results.items():
        speed_up = results["stock"]["step_seconds"] / result["step_seconds"]
        print(
            f"{name:<25}{result['losses'][0]:>11.5f}{result['losses'][-1]:>11.5f}{result['step_seconds']:>8.2f}"
            f"{speed_up:>9.2f}x{result['peak_bytes'] / 2**20:>10.0f}"
        )
    print("Peak MiB is what a step adds to the resting process (weights and DDP buckets), on the fuller rank.")
    print("\nPatches encoded in each timed step, rank 0/rank 1, and the busier rank over the mean:")
    for name, result in results.items():
        steps = " ".join(f"{a:>4}/{b:<4}" for a, b in zip(*result["patches_by_rank"], strict=True))
        print(f"{name:<25}{steps}  {result['busiest_over_mean']:.2f}")


def train(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // RANKS))
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=5), RANKS, rank)
    torch.manual_seed(0)
    config = small_config()
    initial = Qwen2_5_VLForConditionalGeneration(config).train()
    variants = {name: Variant(copy.deepcopy(initial), *settings) for name, settings in VARIANTS.items()}

    # The first step warms up. The last measures memory, which would disturb a timing.
    for step in tqdm(range(options.steps + 2), desc="steps", disable=rank != 0):
        batch = make_batch(config, step, rank)
        for variant in variants.values():
            if step == 0:
                variant.step(batch)
            elif step <= options.steps:
                variant.timed_step(batch)
            else:
                with PeakMemory() as memory:
                    variant.step(batch)
                variant.peak_bytes = memory.rise

    results = {name: summarise(variant, slice(1, -1)) for name, variant in variants.items()}
    dist.destroy_process_group()
    if rank == 0:
        shares = arithmetic_shares(initial, np.mean(results["stock"]["patches_by_rank"]))
        report(results, shares)
        if options.output:
            options.output.write_text(json.dumps({"format_version": 1, "shares": shares, "variants": results}) + "\n")
        for name, result in results.items():
            np.testing.assert_allclose(result["losses"], results["stock"]["losses"], rtol=1e-5, err_msg=name)
        print("\nEvery variant's loss equals the stock model's at every step, to 1e-5.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each variant (default: %(default)s)")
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
