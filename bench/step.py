"""A whole training step of a model with a large head on two DDP ranks: stock, patched, and with each feature alone."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from bench.harness import Case
from bench.ranks import OnRanks

_ROUNDS = 8
_UNIFORM_CELLS = 5
# name: the options of patch_model, or None for the stock model
_VARIANTS: dict[str, dict[str, bool] | None] = {
    "stock": None,
    "patched": {},
    "fused loss only": {"balance_encoder": False},
    "balancing only": {"fuse_loss": False},
}

MakeBatch = Callable[[Any, int, int], dict[str, Tensor]]


class _WithShares(OnRanks):
    def measure(self, title: str, rounds: int | None) -> dict[str, Any]:
        """Adds what each feature saves: the mean of applying it first and last, so that the two add up to the whole."""
        result = super().measure(title, rounds)
        ratios = {row["name"]: row["ratio_to_baseline"] for row in result["contenders"]}
        both, fused, balanced = ratios["patched"], ratios["fused loss only"], ratios["balancing only"]
        result["facts"]["speed-up"] = round(1 / both, 2)
        result["facts"]["share of the stock time saved by"] = {
            "fused loss": round((1 - fused + balanced - both) / 2, 2),
            "balancing": round((1 - balanced + fused - both) / 2, 2),
        }
        return result


def cases() -> Iterator[tuple[str, OnRanks]]:
    yield "training step, long-tailed images, 70% masked", _WithShares(partial(_case, _long_tailed))
    yield "training step, uniform images, all labelled", _WithShares(partial(_case, _uniform))


def _long_tailed(config: Any, step: int, rank: int) -> dict[str, Tensor]:
    from bench import large_head

    return large_head.make_batch(config, step, rank)


def _uniform(config: Any, step: int, rank: int) -> dict[str, Tensor]:
    """Images of the long tail's median size, and a label on every token: nothing to balance and nothing to drop."""
    from bench import large_head

    batch = large_head.make_batch(config, step, rank, cells=np.full((large_head.IMAGES_PER_RANK, 2), _UNIFORM_CELLS))
    return {**batch, "labels": batch["input_ids"]}


def _case(make_batch: MakeBatch) -> Case:
    from transformers import Qwen2_5_VLForConditionalGeneration

    from bench import large_head

    torch.manual_seed(0)
    config = large_head.small_config()
    initial = Qwen2_5_VLForConditionalGeneration(config).train()
    by_rank = [[make_batch(config, step, rank) for step in range(_ROUNDS)] for rank in range(dist.get_world_size())]

    def stepper(options: dict[str, bool] | None) -> Callable[[], None]:
        model = copy.deepcopy(initial)
        if options is not None:
            pymmperf.patch_model(model, **options)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        # The harness calls all variants equally often, so in each round they have the same batch and weights.
        batches = itertools.cycle(by_rank[dist.get_rank()])

        def step() -> None:
            wrapped(**next(batches)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()  # DDP rebuilds its buckets in the second step, which must not be the one whose memory is measured.
        return step

    patches = np.array([[len(batch["pixel_values"]) for batch in batches] for batches in by_rank])
    shares = large_head.arithmetic_shares(initial, patches.mean())
    facts = {
        "shares of the stock step's arithmetic": {part: round(float(share), 2) for part, share in shares.items()},
        "busier rank's patches over the mean": round(float(patches.max(0).sum() / patches.mean(0).sum()), 2),
    }
    return Case({name: stepper(options) for name, options in _VARIANTS.items()}, "stock", _ROUNDS, facts)
