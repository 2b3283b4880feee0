"""The planners beside a plain Python greedy."""

import heapq
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

import pymmperf
from bench import image_sizes
from bench.harness import Case, on_both_backends
from pymmperf.ops.rank_table import dist_sort, greedy_global_table, greedy_micro_batch_table

_IMAGES_PER_RANK, _DRAWS = 16, 20
_PEER = "Python heapq greedy"


def heapq_greedy(costs: list[int], ranks: int) -> list[int]:
    loads, destinations = [(0, rank) for rank in range(ranks)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, rank = loads[0]
        destinations[item] = rank
        heapq.heapreplace(loads, (load + costs[item], rank))
    return destinations


def _draw(patch_counts: np.ndarray, ranks: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sizes = np.random.default_rng(seed).choice(patch_counts, ranks * _IMAGES_PER_RANK)
    return image_sizes.cost(sizes), np.repeat(np.arange(ranks), _IMAGES_PER_RANK), sizes


def _quality(patch_counts: np.ndarray, ranks: int) -> dict[str, dict[str, float]]:
    scores: dict[str, list[tuple[float, float]]] = {}
    for seed in range(_DRAWS):
        costs, owners, sizes = _draw(patch_counts, ranks, seed)
        plans = {
            "unbalanced": owners,
            "plan_balance": pymmperf.plan_balance(costs, owners, ranks, sizes=sizes).destinations.numpy(),
            _PEER: np.array(heapq_greedy(costs.tolist(), ranks)),
        }
        for name, destinations in plans.items():
            busiest = np.bincount(destinations, costs).max() / max(costs.sum() / ranks, costs.max())
            scores.setdefault(name, []).append((busiest, sizes[destinations != owners].sum() / sizes.sum()))
    keys = ("busiest over lower bound", "share of patches moved")
    return {name: dict(zip(keys, np.mean(draws, 0).round(4).tolist(), strict=True)) for name, draws in scores.items()}


def cases(size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, partial[Case]]]:
    for list_name, pixel_sizes in size_lists.items():
        patch_counts = np.array([image_sizes.patches(*size) for size in pixel_sizes.tolist()])
        for ranks in (64, 1024):
            yield f"plan_balance {ranks}x{_IMAGES_PER_RANK} {list_name}", partial(_balance_case, patch_counts, ranks)
        for kind in ("global", "micro-batch"):
            yield f"greedy {kind} 1024x{_IMAGES_PER_RANK} {list_name}", partial(_greedy_case, patch_counts, 1024, kind)
    yield "dist_sort 1024 ranks", partial(_dist_sort_case, 1024)


def _balance_case(patch_counts: np.ndarray, ranks: int) -> Case:
    costs, owners, sizes = _draw(patch_counts, ranks, 0)
    contenders = on_both_backends(partial(pymmperf.plan_balance, costs, owners, ranks, sizes=sizes))
    contenders[_PEER] = partial(heapq_greedy, costs.tolist(), ranks)
    return Case(contenders, "native", rounds=15, facts=_quality(patch_counts, ranks))


def _greedy_case(patch_counts: np.ndarray, ranks: int, kind: str) -> Case:
    _, owners, sizes = _draw(patch_counts, ranks, 0)
    table = torch.from_numpy(np.stack([owners, np.arange(len(sizes)) % _IMAGES_PER_RANK, sizes], axis=1))
    algorithm = greedy_global_table if kind == "global" else greedy_micro_batch_table
    contenders = on_both_backends(partial(algorithm, table, ranks))
    contenders[_PEER] = partial(heapq_greedy, (sizes**2).tolist(), ranks)
    return Case(contenders, "native", rounds=25)


def _dist_sort_case(ranks: int) -> Case:
    counts = np.random.default_rng(0).integers(0, 64, ranks)
    return Case(on_both_backends(partial(dist_sort, counts)), "native", rounds=15)
