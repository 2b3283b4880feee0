"""The quality of `plan_tokens`' plans, and its errors."""

import doctest
import itertools

import numpy as np
import pytest
import torch

from pymmperf.backend import loader
from pymmperf.ops.rank_table import plan_tokens, tokens
from tests.support.helpers import assert_same_error
from tests.support.token_plans import check_pieces, loads_and_time, ranks_by_token

FLAT = {"linear": 1, "quadratic": 0}


def pieces(plan):
    return np.stack(plan[:4], axis=1).tolist()


def tokens_by_rank(plan):
    return np.bincount(plan.ranks, plan.stops - plan.starts)


def test_no_documents_and_empty_ones(backend):
    plan = plan_tokens([], [], 3, **FLAT, can_cut=[])
    assert pieces(plan) == [] and plan.loads_before.tolist() == plan.loads_after.tolist() == [0, 0, 0]
    plan = plan_tokens([0, 9, 0], [2, 2, 1], 3, **FLAT)
    assert pieces(plan) == [[0, 0, 0, 2], [1, 0, 3, 0], [1, 3, 6, 1], [1, 6, 9, 2], [2, 0, 0, 1]]


@pytest.mark.parametrize(("lengths", "is_left"), [([103, 97], True), ([107, 93], False)])
def test_an_even_batch_is_left_alone(backend, lengths, is_left):
    plan = plan_tokens(lengths, [0, 1], 2, **FLAT, tolerance=0.03)
    assert (pieces(plan) == [[0, 0, lengths[0], 0], [1, 0, lengths[1], 1]]) == is_left


def test_one_whole_document_moves_if_that_is_enough(backend):
    plan = plan_tokens([500, 200, 100, 400], [0, 0, 0, 1], 2, **FLAT)
    assert pieces(plan) == [[0, 0, 500, 0], [1, 0, 200, 1], [2, 0, 100, 0], [3, 0, 400, 1]]


@pytest.mark.parametrize(
    ("options", "loads"),
    [
        ({}, [4000, 4000]),
        # Each token that leaves saves 10, and sends one key.
        ({"key_cost": 9}, [4000, 4000]),
        ({"key_cost": 10}, [7000, 1000]),
        ({"key_cost": 5, "move_cost": 4}, [4000, 4000]),
        ({"key_cost": 5, "move_cost": 5}, [7000, 1000]),
        # Only 29 keys cross the cut, and it saves 3,000.
        ({"key_cost": 103, "window": 30}, [4000, 4000]),
        ({"key_cost": 104, "window": 30}, [7000, 1000]),
        ({"can_cut": False}, [7000, 1000]),
        ({"can_cut": torch.tensor([False, True])}, [7000, 1000]),
        ({"can_cut": [True, False]}, [4000, 4000]),
    ],
)
def test_a_cut_is_made_only_where_it_pays(backend, options, loads):
    plan = plan_tokens([700, 100], [0, 1], 2, linear=10, quadratic=0, tolerance=0, **options)
    assert plan.loads_after.tolist() == loads


def test_dear_keys_make_a_less_even_but_quicker_plan(backend):
    lengths, costs = [300, 250, 100, 100], {"linear": 100, "quadratic": 0, "move_cost": 10}
    plans = [plan_tokens(lengths, range(4), 4, **costs, key_cost=cost) for cost in (0, 50)]
    free, dear = (loads_and_time(ranks_by_token(plan, lengths), range(4), 4, **costs, key_cost=50) for plan in plans)
    assert max(free[0]) < max(dear[0]) < 30_000 and dear[1] < 0.9 * free[1]
    assert len(plans[1].ranks) < len(plans[0].ranks)


def test_documents_that_cannot_be_cut_are_separated(backend):
    plan = plan_tokens([60, 60, 90, 90], [0, 0, 1, 2], 3, **FLAT, can_cut=[False, False, True, True], tolerance=0)
    check_pieces(plan, [60, 60, 90, 90], [0, 0, 1, 2], 3, [False, False, True, True])
    assert plan.loads_after.tolist() == [100, 100, 100]


@pytest.mark.parametrize("lengths", [[100, 100, 100, 100], [200, 200]])
def test_work_stays_on_its_node(backend, lengths):
    nodes, owners = np.array([7, -1, 7, -1]), np.repeat([0, 1], len(lengths) // 2)
    aware, unaware = (plan_tokens(lengths, owners, 4, **FLAT, nodes=given, tolerance=0) for given in (nodes, None))
    assert aware.loads_after.tolist() == unaware.loads_after.tolist() == [100] * 4
    assert all(nodes[aware.ranks] == nodes[owners[aware.documents]])
    assert any(nodes[unaware.ranks] != nodes[owners[unaware.documents]])


def test_work_leaves_a_node_that_has_too_much(backend):
    plan = plan_tokens([300, 100], [0, 1], 4, **FLAT, nodes=[0, 0, 1, 1], tolerance=0)
    assert plan.loads_after.tolist() == [100] * 4


@pytest.mark.parametrize(("linear", "quadratic"), [(1, 0), (2400, 1), (0, 1)])
@pytest.mark.parametrize("length", [100, 4000])
def test_a_long_sample_spreads_in_both_tokens_and_work(backend, linear, quadratic, length):
    plan = plan_tokens([length, 8 * length, length, length], range(4), 4, linear=linear, quadratic=quadratic)
    assert plan.loads_after.max() <= 1.02 * plan.loads_after.mean()
    assert tokens_by_rank(plan).max() <= 0.38 * 8 * length


def test_zigzag_order(backend):
    plan = plan_tokens([800], [0], 4, linear=0, quadratic=2, tolerance=0)
    assert plan.ranks.tolist() == [0, 1, 2, 3, 2, 1, 0]
    assert plan.stops.tolist() == [100, 200, 300, 500, 600, 700, 800]
    # Under a short window all tokens cost about the same, so plain cuts are as even and fetch less.
    assert len(plan_tokens([800], [0], 4, linear=0, quadratic=2, window=8).ranks) == 4


def test_whole_documents_beside_every_assignment(backend):
    random, ratios = np.random.default_rng(0), []
    assignments = np.array(list(itertools.product(range(3), repeat=7)))
    for _ in range(100):
        lengths, owners = random.integers(1, 100, 7), random.integers(0, 3, 7)
        costs = 50 * lengths + lengths**2
        best = np.max([(assignments == rank) @ costs for rank in range(3)], axis=0).min()
        plan = plan_tokens(lengths, owners, 3, linear=50, quadratic=2, can_cut=False, tolerance=0)
        ratios.append(plan.loads_after.max() / best)
    assert min(ratios) == 1 and np.mean(ratios) <= 1.005 and max(ratios) <= 1.1


def test_cuts_beside_every_single_cut(backend):
    random, ratios = np.random.default_rng(0), []
    for _ in range(12):
        lengths = [int(random.integers(30, 60)), int(random.integers(1, 30))]
        costs = {"linear": 100, "quadratic": 1, "move_cost": 3, "key_cost": int(random.choice([5, 30, 200]))}
        heads = [np.arange(lengths[0]) < cut for cut in range(lengths[0])]
        choices = [[side.astype(int), np.full(lengths[1], 1)] for head in heads for side in (head, ~head)]
        times = [loads_and_time(choice, [0, 1], 2, **costs)[1] for choice in choices]
        plan = plan_tokens(lengths, [0, 1], 2, **costs, tolerance=0)
        ratios.append(loads_and_time(ranks_by_token(plan, lengths), [0, 1], 2, **costs)[1] / min(times))
    assert max(ratios) <= 1.03


ERRORS = [
    (ValueError, "lengths has 2 entries, but owners has 1", {"owners": [0]}),
    (ValueError, "lengths has 2 entries, but can_cut has 3", {"can_cut": [True] * 3}),
    (TypeError, "can_cut must be a bool", {"can_cut": [0, 1]}),
    (TypeError, "can_cut must be a bool", {"can_cut": None}),
    (ValueError, "must not be negative, got -1", {"lengths": [1, -1]}),
    (ValueError, "4294967297 tokens, more than the limit", {"lengths": [2**32, 1]}),
    (ValueError, "outside a world of 2 ranks", {"owners": [0, 2]}),
    (ValueError, "nodes has 1 entries, but world_size is 2", {"nodes": [0]}),
    (TypeError, "linear must be an integer", {"linear": 1.5}),
    (ValueError, "key_cost must be at least 0", {"key_cost": -1}),
    (ValueError, "window must be at least 1", {"window": 0}),
    (ValueError, "tolerance must not be negative", {"tolerance": -0.1}),
    (ValueError, "give the costs in a larger unit", {"linear": 2**60}),
]


@pytest.mark.parametrize(("error", "message", "changes"), ERRORS)
def test_bad_input(error, message, changes):
    arguments = {"lengths": [3, 1], "owners": [0, 1], "world_size": 2, **FLAT, **changes}
    assert_same_error(lambda: plan_tokens(**arguments), error, message)


def test_a_huge_tolerance_moves_nothing(backend):
    assert pieces(plan_tokens([9], [1], 3, **FLAT, tolerance=1e300)) == [[0, 0, 9, 1]]


@pytest.mark.parametrize("position", range(10))
def test_the_native_planner_checks_its_own_arguments(position):
    valid = [*(np.array(values, dtype=np.int64) for values in ([3, 1], [0, 1], [1, 1], [0, 0])), 1, 1, 1, 1, 1, 1]
    assert loader.load().plan_tokens(*valid)[4].tolist() == [5, 1]
    for bad in [valid[position][:1], valid[position][:0]] if position < 4 else [-1, -(2**63)]:
        with pytest.raises(ValueError):
            loader.load().plan_tokens(*valid[:position], bad, *valid[position + 1 :])


def test_the_docstrings_example(backend):
    failed, attempted = doctest.testmod(tokens, verbose=False)
    assert attempted and not failed
