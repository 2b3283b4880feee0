import itertools
import random

import numpy as np
import pytest
import torch

from bench import image_sizes
from pymmperf import plan_balance, use_backend
from pymmperf.ops.rank_table import dist_sort, greedy_global_table, greedy_micro_batch_table
from tests.support.helpers import assert_same_error, golden


def loads(costs, ranks, world_size):
    return [sum(cost for cost, rank in zip(costs, ranks, strict=True) if rank == r) for r in range(world_size)]


def on_both_backends(function):
    results = []
    for backend in ("native", "python"):
        with use_backend(backend):
            results.append(function())
    return results


def random_problem(rng):
    world_size = rng.choice([1, 2, 3, 8, 70])
    items, largest = (
        world_size * rng.choice([0, 1, 2, 5, 40 if world_size < 70 else 3]),
        rng.choice([1, 9, 10**4, 2**54]),
    )
    costs = [int(largest * rng.random() ** rng.choice([1, 4])) + rng.randint(0, 1) for _ in range(items)]
    holders = rng.choice([1, world_size])
    options = {"tolerance": rng.choice([0, 0.01, 0.2])}
    if rng.random() < 0.5:
        options["sizes"] = [rng.randint(0, 50) for _ in costs]
    if rng.random() < 0.3:
        options["items_per_rank"] = items // world_size
    return costs, [rng.randrange(holders) for _ in costs], world_size, options


@pytest.mark.parametrize("seed", range(300))
def test_plans_agree_between_back_ends_and_keep_their_promises(seed):
    costs, owners, world_size, options = random_problem(random.Random(seed))
    plan, fallback = on_both_backends(lambda: plan_balance(costs, owners, world_size, **options))
    destinations = plan.destinations.tolist()
    assert plan.destinations.dtype == torch.int64 and destinations == fallback.destinations.tolist()
    before, after = loads(costs, owners, world_size), loads(costs, destinations, world_size)
    assert (plan.loads_before.tolist(), plan.loads_after.tolist()) == (before, after)
    assert plan.lower_bound == pytest.approx(max([sum(costs) / world_size, *costs]))
    sizes = options.get("sizes", costs)
    moved = sum(size for size, a, b in zip(sizes, owners, destinations, strict=True) if a != b)
    assert plan.moved_share == pytest.approx(moved / max(sum(sizes), 1))
    if "items_per_rank" in options:
        assert set(np.bincount(destinations, minlength=world_size)) == {options["items_per_rank"]}
        if sorted(owners) != sorted(destinations):
            return
    assert max(after) < max(before) or destinations == owners


def test_small_plans_are_near_the_optimum(backend):
    rng, ratios = random.Random(0), []
    for _ in range(40):
        costs, owners = [rng.randint(1, 100) for _ in range(7)], [rng.randrange(3) for _ in range(7)]
        best = min(max(loads(costs, ranks, 3)) for ranks in itertools.product(range(3), repeat=7))
        ratios.append(int(plan_balance(costs, owners, 3, tolerance=0).loads_after.max()) / best)
    assert max(ratios) <= 4 / 3 and np.mean(ratios) <= 1.01


@pytest.mark.parametrize("items_per_rank", [None, 16])
def test_long_tailed_images_are_balanced_by_moving_few_patches(backend, items_per_rank):
    patches = np.array([image_sizes.patches(*size) for size in image_sizes.synthetic_sizes(1024).tolist()])
    owners = np.arange(1024) // 16
    plan = plan_balance(image_sizes.cost(patches), owners, 64, sizes=patches, items_per_rank=items_per_rank)
    assert plan.loads_before.max() > 1.3 * plan.lower_bound
    assert plan.loads_after.max() <= 1.01 * plan.lower_bound and plan.moved_share <= 0.16


def test_nothing_moves_within_the_tolerance(backend):
    costs, owners = [50, 50, 3, 50, 47], [0, 0, 0, 1, 1]
    assert plan_balance(costs, owners, 2, tolerance=0.03).destinations.tolist() == owners
    assert plan_balance(costs, owners, 2, tolerance=0.02).destinations.tolist() == [0, 0, 1, 1, 1]


def test_the_item_that_is_cheaper_to_send_moves(backend):
    assert plan_balance([5, 5], [0, 0], 2, sizes=[1, 9]).destinations.tolist() == [1, 0]
    assert plan_balance([5, 5], [0, 0], 2, sizes=[9, 1]).destinations.tolist() == [0, 1]


def test_counts_may_differ_by_rank(backend):
    plan = plan_balance([1, 1, 1, 3], [2] * 4, 3, items_per_rank=[3, 1, 0])
    assert plan.destinations.tolist() == [0, 0, 0, 1]


def test_a_search_that_runs_out_of_work_still_ends_balanced_and_equal():
    costs = np.random.default_rng(0).integers(1, 1000, 60_000)
    plan, fallback = on_both_backends(lambda: plan_balance(costs, np.zeros_like(costs), 2))
    assert torch.equal(plan.destinations, fallback.destinations)
    assert plan.loads_after.max() <= 1.02 * plan.lower_bound


def test_inputs_are_neither_changed_nor_shared(backend):
    costs, owners = torch.tensor([3, 3]), np.array([0, 1])
    plan_balance(costs, owners, 2).destinations.fill_(7)
    counts = np.array([8, 2, 6, 0])
    dist_sort(counts)
    assert (costs.tolist(), owners.tolist(), counts.tolist()) == ([3, 3], [0, 1], [8, 2, 6, 0])


def table_of(lengths):
    return torch.tensor([[rank, i, length] for rank, held in enumerate(lengths) for i, length in enumerate(held)])


def by_rank(table, counts):
    return [rows.tolist() for rows in table.split(counts.tolist())]


@pytest.mark.parametrize("case", golden("sort_global"))
def test_the_global_greedy_equals_the_recorded_one(backend, case):
    options = {name: case[name] for name in ("num_replicas", "image_encoder_dp", "max_batch_capacity")}
    assert by_rank(*greedy_global_table(table_of(case["lengths"]), **options)) == case["out"]


@pytest.mark.parametrize("case", golden("sort_mbs"))
def test_the_micro_batch_greedy_equals_the_recorded_one(backend, case):
    assert by_rank(*greedy_micro_batch_table(table_of(case["lengths"]), case["num_replicas"])) == case["out"]


@pytest.mark.parametrize("ranks, per_rank, longest", [(1, 5, 9), (3, 0, 9), (5, 8, 2), (37, 6, 10**8), (64, 1, 300)])
def test_greedy_ties_go_to_the_earlier_row_and_the_lower_bucket(backend, ranks, per_rank, longest):
    table = torch.randint(longest, (ranks * per_rank, 4))
    for function, places in ((greedy_micro_batch_table, len(table)), (greedy_global_table, per_rank)):
        buckets = [[] for _ in range(ranks)]
        for row in sorted(table.tolist(), key=lambda row: -row[2]):
            min((b for b in buckets if len(b) < places), key=lambda b: sum(r[2] ** 2 for r in b)).append(row)
        assert by_rank(*function(table, ranks)) == buckets


@pytest.mark.parametrize("case", golden("dist_sort"))
def test_dist_sort_equals_the_recorded_one(backend, case):
    transfers, targets = dist_sort(case["counts"])
    assert (transfers.tolist(), targets) == (case["transfer"], case["target"])


def test_dist_sort_evens_out_every_small_input_with_the_fewest_moves():
    for counts in itertools.product(range(5), repeat=4):
        (transfers, targets), fallback = on_both_backends(lambda counts=counts: dist_sort(counts))
        assert (transfers.tolist(), targets) == (fallback[0].tolist(), fallback[1])
        assert (counts - transfers.sum(1) + transfers.sum(0)).tolist() == targets and max(targets) - min(targets) <= 1
        assert transfers.sum() == np.maximum(np.sort(counts) - np.sort(targets), 0).sum()


TABLE = table_of([[4, 3, 2], [1, 5, 6]])


@pytest.mark.parametrize(
    "call, kind, pattern",
    [
        (lambda: plan_balance([1, -2], [0, 0], 2), ValueError, r"costs\[1\] .* -2"),
        (lambda: plan_balance([1], [0], 2, sizes=[-1]), ValueError, r"sizes\[0\] .* -1"),
        (lambda: plan_balance([1, 2], [0, 2], 2), ValueError, r"owners\[1\] = 2 .* 2 ranks"),
        (lambda: plan_balance([1], [-1], 2), ValueError, r"owners\[0\] = -1"),
        (lambda: plan_balance([2**62] * 4, [0] * 4, 2), ValueError, "sum of costs overflows"),
        (lambda: plan_balance([1, 2**63], [0, 0], 2), ValueError, rf"costs\[1\] .* {2**63}"),
        (lambda: plan_balance([1.5], [0], 2), TypeError, r"costs\[0\] .* 1.5"),
        (lambda: plan_balance([1, 2], [0], 2), ValueError, "costs has 2 entries, but owners has 1"),
        (lambda: plan_balance([1], [0], 2, sizes=[]), ValueError, "sizes has 0"),
        (lambda: plan_balance([1], [0], 0), ValueError, "world_size .* 0"),
        (lambda: plan_balance([1], [0], 2**40), ValueError, "world_size must be at most"),
        (lambda: plan_balance([1], [0], 2, tolerance=-1), ValueError, "tolerance .* -1"),
        (lambda: plan_balance([1], [0], 2, tolerance=float("nan")), ValueError, "tolerance .* nan"),
        (lambda: plan_balance([1] * 3, [0] * 3, 2, items_per_rank=2), ValueError, "4 places .* 3 items"),
        (lambda: plan_balance([1], [0], 2, items_per_rank=[1, [0]]), TypeError, "items_per_rank must be a sequence"),
        (lambda: greedy_global_table(TABLE, 4), ValueError, "6 rows .* num_replicas=4"),
        (lambda: greedy_global_table(TABLE, 2, max_batch_capacity=4), ValueError, "buckets of 4 rows"),
        (lambda: greedy_global_table(TABLE, 2, image_encoder_dp=4, max_batch_capacity=1), ValueError, "of 0 rows"),
        (lambda: greedy_micro_batch_table(TABLE[:, :2], 2), ValueError, r"table .* \[6, 2\]"),
        (lambda: greedy_micro_batch_table(-TABLE, 2), ValueError, r"lengths\[0\] .* -4"),
        (lambda: greedy_micro_batch_table(TABLE * 2**30, 2), ValueError, "squared lengths overflows"),
        (lambda: dist_sort([]), ValueError, "counts .* none"),
        (lambda: dist_sort([3, -1]), ValueError, r"counts\[1\] .* -1"),
    ],
)
def test_bad_input(call, kind, pattern):
    assert_same_error(call, kind, pattern)
