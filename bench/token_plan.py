"""The token planner on the batches of a large job: what its plans achieve, and how long they take to make."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bench.harness import Case, on_both_backends
from pymmperf.ops.rank_table import TokenPlan, plan_tokens

# A miniature of Qwen2.5-VL-3B's decoder. Work is in multiply-adds.
_LAYERS, _WIDTH, _KEY_WIDTH, _MLP_WIDTH = 4, 256, 64, 1376
_LINEAR = _LAYERS * _WIDTH * (2 * _WIDTH + 2 * _KEY_WIDTH + 3 * _MLP_WIDTH)
_QUADRATIC = _LAYERS * 2 * _WIDTH
# About the full-size model's shares of a token's training work, if a byte takes as long as 4,000 multiply-adds.
_MOVE_COST, _KEY_COST = _LINEAR // 140, _LINEAR // 30
_RANKS_PER_NODE, _DRAWS = 8, 20


def image_tokens(pixel_sizes: np.ndarray) -> np.ndarray:
    """The tokens of each image at half its sides: one for each cell of 28 pixels, and at most 512."""
    return np.minimum(np.maximum(np.round(pixel_sizes / 56), 1).prod(axis=1), 512).astype(np.int64)


def _draw(images: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The lengths of samples with a question and an answer, of which a fifth have no image."""
    random = np.random.default_rng(seed)
    text = sum(np.ceil(random.lognormal(math.log(median), 1, count)).astype(np.int64) for median in (15, 30))
    return text + random.choice(images, count) * (random.random(count) >= 0.2)


def _planner(lengths: np.ndarray, ranks: int) -> Callable[..., TokenPlan]:
    owners, nodes = np.repeat(np.arange(ranks), len(lengths) // ranks), np.arange(ranks) // _RANKS_PER_NODE
    costs = {"linear": _LINEAR, "quadratic": _QUADRATIC, "move_cost": _MOVE_COST, "key_cost": _KEY_COST}
    return partial(plan_tokens, lengths, owners, ranks, nodes=nodes, **costs)


def _fetched_keys(plan: TokenPlan) -> int:
    """A rank fetches the keys before its last piece of a document, except for those that it holds."""
    order = np.lexsort((plan.starts, plan.ranks, plan.documents))
    is_last = np.append((np.diff(plan.documents[order]) != 0) | (np.diff(plan.ranks[order]) != 0), True)
    return int(plan.stops[order][is_last].sum() - (plan.stops - plan.starts).sum())


def _count(lengths: np.ndarray, ranks: int) -> dict[str, float]:
    planner = _planner(lengths, ranks)
    plan, whole = planner(), planner(can_cut=False)
    sizes, owners, mean = plan.stops - plan.starts, plan.documents // (len(lengths) // ranks), plan.loads_before.mean()
    moved = sizes[plan.ranks != owners].sum()
    # Values sent in a forward pass. Ulysses sends queries, keys, values and results in every layer.
    values = 2 * _WIDTH * moved + _LAYERS * 2 * _KEY_WIDTH * _fetched_keys(plan)
    ulysses_values = _LAYERS * 2 * (_WIDTH + _KEY_WIDTH) * lengths.sum() * (1 - 1 / ranks)
    return {
        "busiest over mean, as loaded": plan.loads_before.max() / mean,
        "busiest over mean, whole documents": whole.loads_after.max() / mean,
        "busiest over mean": plan.loads_after.max() / mean,
        "cuts per rank": (len(sizes) - len(lengths)) / ranks,
        "share moved": moved / lengths.sum(),
        "share moved off its node": sizes[plan.ranks // _RANKS_PER_NODE != owners // _RANKS_PER_NODE].sum()
        / lengths.sum(),
        "bytes over Ulysses'": values / ulysses_values,
    }


def counts(images: np.ndarray, ranks: int, micro_batch: int, draws: int = _DRAWS) -> dict[str, float]:
    """Means over random batches, and the balance of the worst of them."""
    rows = [_count(_draw(images, ranks * micro_batch, seed), ranks) for seed in range(draws)]
    means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
    worst = {"busiest over mean, worst draw": max(row["busiest over mean"] for row in rows)}
    return {name: round(float(value), 4) for name, value in (means | worst).items()}


def _case(images: np.ndarray, ranks: int, micro_batch: int) -> Case:
    contenders = on_both_backends(_planner(_draw(images, ranks * micro_batch, 0), ranks))
    return Case(contenders, "native", rounds=5, facts=counts(images, ranks, micro_batch))


def cases(size_lists: dict[str, np.ndarray]) -> Iterator[tuple[str, partial[Case]]]:
    for list_name, pixel_sizes in size_lists.items():
        for ranks in (4, 8, 64, 1024, 4096, 16_384):
            for micro_batch in (1, 4, 8, 16):
                make_case = partial(_case, image_tokens(pixel_sizes), ranks, micro_batch)
                yield f"plan_tokens {ranks} ranks x {micro_batch} {list_name}", make_case
