"""`plan_tokens` against its promises, and the native planner against its twin."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pymmperf import use_backend
from pymmperf.backend import loader
from pymmperf.ops.rank_table import TokenPlan, fallback_tokens, plan_tokens
from tests.support.strategies import quick
from tests.support.token_plans import check_pieces, loads_and_time, ranks_by_token

many = settings(quick, max_examples=4 * quick.max_examples)


@st.composite
def batches(draw, max_ranks, max_length):
    """Long-tailed lengths, owners, a world size and options. NumPy draws the arrays, which is far quicker."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    world_size = int(random.integers(1, max_ranks + 1))
    count = random.integers(0, random.choice([1, 2, 6]) * world_size + 2)
    lengths = (random.random(count) ** random.choice([0.1, 2, 10]) * random.choice([4, max_length])).astype(np.int64)
    options = {
        "can_cut": random.random(count) < random.choice([0.6, 1]),
        "nodes": random.integers(-1, random.choice([0, 2]), world_size),
        "tolerance": float(random.choice([0, 0.01, 0.2])),
    }
    return lengths, random.integers(0, world_size, count), world_size, options


def costs(*linears):
    return st.fixed_dictionaries(
        {
            "linear": st.sampled_from(linears),
            "quadratic": st.sampled_from([1, 0, 7]),
            "window": st.sampled_from([None, None, 1, 5, 40]),
            "move_cost": st.sampled_from([0, 1, 30]),
            "key_cost": st.sampled_from([0, 1, 30]),
        }
    )


def assert_equal_plans(first, second):
    assert [field.tolist() for field in first] == [field.tolist() for field in second]


def on_both_backends(*arguments, **options):
    with use_backend("native"):
        plan = plan_tokens(*arguments, **options)
    with use_backend("python"):
        assert_equal_plans(plan, plan_tokens(*arguments, **options))
    return plan


@many
@given(batches(8, 150), costs(100, 0, 1))
def test_a_plan_keeps_its_promises(batch, costs):
    lengths, owners, world_size, options = batch
    plan = on_both_backends(lengths, owners, world_size, **costs, **options)
    check_pieces(plan, lengths, owners, world_size, options["can_cut"])
    at_home = [np.full(length, owner) for length, owner in zip(lengths, owners, strict=True)]
    before, time_before = loads_and_time(at_home, owners, world_size, **costs)
    after, time_after = loads_and_time(ranks_by_token(plan, lengths), owners, world_size, **costs)
    assert (plan.loads_before.tolist(), plan.loads_after.tolist()) == (before, after)
    assert time_after < time_before or plan.ranks.tolist() == owners.tolist()
    if len(plan.ranks) > len(lengths):
        whole = on_both_backends(lengths, owners, world_size, **costs, **{**options, "can_cut": False})
        _, time_whole = loads_and_time(ranks_by_token(whole, lengths), owners, world_size, **costs)
        assert time_whole - time_after > options["tolerance"] * sum(before) / world_size


@many
@given(batches(40, 2**23), costs(2**28, 0, 1, 10**6))
def test_the_twins_agree_on_large_numbers(batch, costs):
    lengths, owners, world_size, options = batch
    plan = on_both_backends(lengths, owners, world_size, **costs, **options)
    check_pieces(plan, lengths, owners, world_size, options["can_cut"])
    assert plan.loads_after.sum() == plan.loads_before.sum()


@quick
@given(batches(40, 10**5))
def test_free_cuts_reach_the_mean(batch):
    lengths, owners, world_size, options = batch
    plan = on_both_backends(lengths, owners, world_size, linear=1, quadratic=0, nodes=options["nodes"], tolerance=0)
    assert plan.loads_after.max() == -(-lengths.sum() // world_size)
    assert len(plan.ranks) - len(lengths) < world_size


SMALL = st.integers(0, 3)
LARGE = st.one_of(SMALL, st.sampled_from([2**29, 2**30, 2**31, 2**32, 2**61, 2**62 - 1, 2**63 - 1]))
HOSTILE = st.one_of(LARGE, LARGE, LARGE, st.sampled_from([-1, -(2**63)]))


def vector(values):
    return np.array(values, dtype=np.int64)


@many
@given(
    st.lists(st.tuples(LARGE, SMALL, HOSTILE), max_size=3),
    st.lists(HOSTILE, min_size=3, max_size=5),
    st.tuples(LARGE, LARGE, LARGE, LARGE, LARGE, LARGE),
)
@example([(2**32, 0, 1)], [0, 0, 1], (0, 2**63 - 1, 2**63 - 1, 0, 0, 0))
@example([(2**32, 0, 1)], [0, 0, 1], (2**30 - 1, 0, 2**63 - 1, 2**63 - 1, 2**63 - 1, 0))
@example([(2**31, 0, 1), (2**31, 0, 1)], [0, 0, 1], (0, 1, 2**29, 1, 1, 0))
@example([(1, 0, 1), (1, 0, 0), (1, 0, 1)], [0, 1, 1], (2**62 // 3, 0, 1, 0, 0, 0))
@example([(1, 0, 1)], [0, 1, 1], (2**62 - 1, 0, 1, 0, 0, 2**63 - 1))
def test_extreme_sizes_are_refused_or_planned_as_by_unbounded_integers(documents, nodes, numbers):
    lengths, owners, can_cut = vector(documents).reshape(-1, 3).T.copy()
    arguments, (linear, quadratic, window) = (lengths, owners, can_cut, vector(nodes), *numbers), numbers[:3]
    work = sum(linear * n + quadratic * (n * n - max(0, n - window) ** 2) // 2 for n in lengths.tolist())
    is_valid = window > 0 and all(owners < len(nodes)) and sum(lengths.tolist()) <= 2**32 and work < 2**62
    try:
        plan = TokenPlan(*loader.load().plan_tokens(*arguments))
    except ValueError:
        assert not is_valid
    else:
        assert is_valid and sum(plan.loads_after.tolist()) == work
        assert_equal_plans(plan, fallback_tokens.plan_tokens(*arguments))
        check_pieces(plan, lengths, owners, len(nodes), can_cut)
