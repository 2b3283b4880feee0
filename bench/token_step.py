"""The time of a training step with `balance_tokens` on two DDP ranks. `bench.tokens` counts its work on more ranks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pymmperf
from bench.harness import Case, MeanOverRanks
from bench.ranks import OnRanks

MICRO_BATCH, ROUNDS, _UNIFORM_ROUNDS = 4, 12, 24
_OURS, _PATCH = "balance_tokens", "default patch"


class _WithTotals(OnRanks):
    def measure(self, title: str, rounds: int | None) -> dict[str, Any]:
        """A run lasts as long as the sum of its steps, in which long steps weigh more than in a median."""
        result = super().measure(title, rounds)
        totals = {row["name"]: sum(row["samples_seconds"]) for row in result["contenders"]}
        ours = totals.pop(_OURS)
        result["facts"][f"total time of {_OURS} over"] = {name: round(ours / x, 3) for name, x in totals.items()}
        return result


def cases(size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, OnRanks]]:
    for model in ("3B", "7B"):
        for name, sizes in size_lists.items():
            yield f"token step {model}, {name}", _WithTotals(partial(_long_tailed, model, sizes))
        yield f"token step {model}, uniform", _WithTotals(partial(_uniform, model))


def _stepper(model: torch.nn.Module, backward: Callable[[Any], object], batches: Sequence[Any]) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # The harness calls all contenders equally often, so in each round they have the same samples.
    coming = itertools.cycle(batches)

    def step() -> None:
        backward(next(coming))
        optimizer.step()
        optimizer.zero_grad()

    step()  # DDP rebuilds its buckets in the second step, which must not be the one whose memory is measured.
    return step


def _under_ddp(name: str, steps: Sequence[Any], patch_options: dict[str, bool] | None) -> Callable[[], None]:
    from bench.tokens import job

    model = job.make_model(name)
    if patch_options is not None:
        pymmperf.patch_model(model, **patch_options)
    find_unused = patch_options is None and job.may_skip_encoder(steps)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    batches = [job.collate(step[dist.get_rank()]) for step in steps]
    return _stepper(model, lambda batch: wrapped(**batch).loss.backward(), batches)


def _long_tailed(name: str, image_sizes: np.ndarray) -> Case:
    from bench.tokens import job, samplers, work

    ranks = dist.get_world_size()
    samples = job.draw_samples(ROUNDS * ranks * MICRO_BATCH, image_sizes)
    steps, model = job.as_drawn(samples, ranks, MICRO_BATCH), job.make_model(name)
    alone = [[job.collate([sample]) for sample in step[dist.get_rank()]] for step in steps]
    unpadded = _stepper(model, lambda batches: sum(job.useful_loss(model, x) for x in batches).backward(), alone)
    contenders = {
        "unpadded, mean of the ranks": MeanOverRanks(unpadded),
        _OURS: _under_ddp(name, steps, {"balance_tokens": True}),
        "stock": _under_ddp(name, steps, None),
        _PATCH: _under_ddp(name, steps, {}),
        "BatchRebalanceSampler": _under_ddp(name, samplers.rebalanced(samples, ranks, MICRO_BATCH), None),
    }
    stock = work.StockWork(model)
    busiest = sum(max(sum(stock.padded(batch)) for batch in step) for step in steps)
    facts = {"stock's busier rank over the mean useful work": round(ranks * busiest / sum(stock.useful(samples)), 2)}
    return Case(contenders, "unpadded, mean of the ranks", ROUNDS, facts)


def _uniform(name: str) -> Case:
    """All samples have one size, so there is nothing to drop and nothing to balance."""
    from bench.tokens import job

    ranks = dist.get_world_size()
    samples = [job.Sample(seed, ((8, 8),), 15, 30) for seed in range(ranks * MICRO_BATCH)]
    steps = job.as_drawn(samples, ranks, MICRO_BATCH)
    contenders = {_PATCH: _under_ddp(name, steps, {}), _OURS: _under_ddp(name, steps, {"balance_tokens": True})}
    return Case(contenders, _PATCH, _UNIFORM_ROUNDS)
