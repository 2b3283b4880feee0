"""The planners against their promises, and the greedy ones against plain Python."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pymmperf import plan_balance
from pymmperf.ops.rank_table import dist_sort, greedy_global_table, greedy_micro_batch_table
from tests.support.strategies import on_every_setting, quick

RANKS = st.integers(1, 9)


def the_same_everywhere(run):
    first, *others = ([tensor.tolist() for tensor in result] for result in on_every_setting(run))
    assert all(other == first for other in others)
    return first


def sums(values, ranks, world_size):
    return [sum(value for value, rank in zip(values, ranks, strict=True) if rank == r) for r in range(world_size)]


@quick
@given(st.data(), RANKS, st.sampled_from([3, 1000, 2**57]), st.sampled_from([0, 0.01, 0.3]), st.booleans())
def test_plan_balance(data, world_size, largest, tolerance, fixes_counts):
    ranks = st.integers(0, world_size - 1)
    items = data.draw(st.lists(st.tuples(st.integers(0, largest), st.integers(0, 50), ranks, ranks), max_size=50))
    costs, sizes, owners, wanted = ([item[i] for item in items] for i in range(4))
    counts = [wanted.count(rank) for rank in range(world_size)]
    options = {"sizes": sizes, "tolerance": tolerance, "items_per_rank": counts if fixes_counts else None}

    def run():
        plan = plan_balance(costs, owners, world_size, **options)
        return [plan.destinations, plan.loads_before, plan.loads_after]

    destinations, before, after = the_same_everywhere(run)
    assert (before, after) == (sums(costs, owners, world_size), sums(costs, destinations, world_size))
    if fixes_counts:
        assert [destinations.count(rank) for rank in range(world_size)] == counts
    else:
        assert max(after) < max(before) or destinations == owners
        # What any greedy guarantees, and the slack that a tolerance allows.
        mean, biggest = sum(costs) / world_size, max(costs, default=0)
        assert max(after) <= (mean + biggest + tolerance * max(mean, biggest)) * (1 + 1e-12)


def plain_greedy(lengths, bucket_count, places):
    buckets = [[] for _ in range(bucket_count)]
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        open_buckets = [bucket for bucket in buckets if len(bucket) < places]
        min(open_buckets, key=lambda bucket: sum(lengths[i] ** 2 for i in bucket)).append(item)
    return buckets


@quick
@given(st.data(), RANKS, st.integers(0, 5), st.sampled_from([2, 1000, 2**28]))
def test_the_greedy_tables(data, world_size, per_rank, largest):
    count = world_size * per_rank
    lengths = data.draw(st.lists(st.integers(0, largest), min_size=count, max_size=count))
    rows = [[item // per_rank, item % per_rank, length] for item, length in enumerate(lengths)]
    table = torch.tensor(rows, dtype=torch.int64).view(-1, 3)
    for algorithm, places in ((greedy_micro_batch_table, count), (greedy_global_table, per_rank)):
        buckets = plain_greedy(lengths, world_size, places)
        expected = [[rows[item] for bucket in buckets for item in bucket], [len(bucket) for bucket in buckets]]
        assert the_same_everywhere(lambda: list(algorithm(table, world_size))) == expected  # noqa: B023


@quick
@given(st.lists(st.one_of(st.integers(0, 9), st.integers(0, 2**58)), min_size=1, max_size=12))
def test_dist_sort_evens_out_with_the_fewest_moves(counts):
    transfers, targets = the_same_everywhere(lambda: [torch.tensor(part) for part in dist_sort(counts)])
    for rank, count in enumerate(counts):
        assert count - sum(transfers[rank]) + sum(row[rank] for row in transfers) == targets[rank]
    share, spare = divmod(sum(counts), len(counts))
    best = [share + (place < spare) for place in range(len(counts))]
    assert sorted(targets, reverse=True) == best
    fewest = sum(max(0, count - target) for count, target in zip(sorted(counts, reverse=True), best, strict=True))
    assert sum(map(sum, transfers)) == fewest
