"""The token planner's counted results on the benchmark's job."""

import numpy as np
import pytest

from bench import token_plan
from bench.image_sizes import synthetic_sizes
from pymmperf import use_backend
from pymmperf.ops.rank_table import plan_tokens


@pytest.mark.parametrize("micro_batch", [1, 4, 8])
@pytest.mark.parametrize(("world_size", "draws"), [(4, 20), (8, 20), (64, 5), (1024, 1), (16_384, 1)])
def test_plans_are_even_and_cheap(world_size, draws, micro_batch):
    with use_backend("native"):
        counts = token_plan.counts(token_plan.image_tokens(synthetic_sizes()), world_size, micro_batch, draws)
    assert counts["busiest over mean, worst draw"] <= 1.03 < counts["busiest over mean, as loaded"]
    assert counts["cuts per rank"] < 1 and 0 < counts["bytes over Ulysses'"] <= 1 / 3


def test_the_count_of_fetched_keys():
    plan = plan_tokens([800], [0], 4, linear=0, quadratic=2, tolerance=0)
    assert np.bincount(plan.ranks, plan.stops - plan.starts).tolist() == [200] * 4
    assert token_plan._fetched_keys(plan) == 600 + 500 + 400 + 300
