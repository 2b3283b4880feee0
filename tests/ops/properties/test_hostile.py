"""The native entry points, past the Python checks, with hostile tables and sizes.

Each call must refuse or be right. `make test-sanitized` also shows that it touches nothing else on the way.
"""

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pymmperf.backend import loader
from tests.support.strategies import quick

many = settings(quick, max_examples=4 * quick.max_examples)
EDGES = [-(2**63), -(2**32), -1, 2**31, 2**32, 2**62, 2**63 - 1]
HOSTILE = st.one_of(st.integers(0, 6), st.integers(0, 2), st.sampled_from(EDGES))
VECTORS = st.lists(HOSTILE, max_size=4)


def result_or_none(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, IndexError):
        return None


def is_valid(runs, source_rows, target_rows):
    ends = [0, *(target + length for _, target, length in runs)]
    return all(
        min(source, length) >= 0 and source + length <= source_rows and end <= target <= target_rows - length
        for (source, target, length), end in zip(runs, ends, strict=False)
    )


@many
@given(st.lists(st.tuples(HOSTILE, HOSTILE, HOSTILE), max_size=3), st.integers(0, 8), st.sampled_from([0, 1, 3]))
def test_the_copy(runs, rows, width):
    native, x = loader.load(), torch.arange(1.0, 6 * width + 1).view(6, width)
    table = torch.tensor(runs, dtype=torch.int64).view(-1, 3)
    result = result_or_none(native.copy_segments, x, table, 0, 1, [rows], 0, 1.0)
    assert (result is not None) == is_valid(runs, 6, rows)
    if result is not None:
        expected = torch.zeros(rows, width)
        for source, target, length in runs:
            expected[target : target + length] = x[source : source + length]
        assert torch.equal(result, expected)
    if (reversed_table := result_or_none(native.reverse_table, table)) is not None:
        assert is_valid(reversed_table.tolist(), 2**63 - 1, 2**63 - 1)


@many
@given(VECTORS, VECTORS, HOSTILE, HOSTILE, st.booleans())
def test_the_run_tables(starts, lengths, rows, length, left):
    native, items = loader.load(), len(lengths)
    if found := result_or_none(native.take_table, starts[:items], lengths[: len(starts)], rows):
        assert is_valid(found[0].tolist(), rows, found[1])
    total = min(max(sum(lengths), -1), 2**63 - 1)
    if found := result_or_none(native.pad_table, lengths, total, length, left):
        assert is_valid(found[0].tolist(), total, items * length) and items * length < 2**63
    if found := result_or_none(native.unpad_table, lengths, items, length, left):
        assert is_valid(found[0].tolist(), items * length, found[1])


@many
@given(st.lists(st.tuples(HOSTILE, HOSTILE, HOSTILE), max_size=4), HOSTILE, HOSTILE, HOSTILE, st.none() | VECTORS)
@example([(2**62, 1, 0)], 1, 0, 0, None)
def test_the_planners(items, ranks, limit, slack, counts):
    native, (costs, sizes, owners) = loader.load(), np.array(items, dtype=np.int64).reshape(-1, 3).T.copy()
    counts = None if counts is None else np.array(counts, dtype=np.int64)
    plan = result_or_none(native.plan_balance, costs, sizes, owners, ranks, limit, slack, counts)
    assert plan is None or (len(plan) == len(items) and all(0 <= rank < ranks for rank in plan))
    if assigned := result_or_none(native.assign_by_squares, costs, ranks, limit):
        assert sorted(assigned[0]) == list(range(len(items))) and all(count <= max(limit, 0) for count in assigned[1])
    if evened := result_or_none(native.dist_sort, costs):
        assert sum(evened[3].tolist()) == sum(costs.tolist())


@many
@given(st.lists(HOSTILE, min_size=1, max_size=3), st.integers(1, 40), HOSTILE)
def test_labels(labels, columns, ignore_index):
    loader.load()
    kernels, logits = torch.ops.pymmperf_native, torch.ones(len(labels), columns)
    is_here = [0 <= label < columns for label in labels]
    arguments = logits, None, None, torch.tensor(labels), None, None, [True, False, False], "sum", ignore_index
    loss = result_or_none(kernels.small_loss, *arguments, 0.0, 0.0, 0.0, torch.float32)
    assert (loss is not None) == all(here or label == ignore_index for here, label in zip(is_here, labels, strict=True))
    assert kernels.softmax_statistics(logits, torch.tensor(labels), 0.0)[:, 2].tolist() == is_here
    kernels.softmax_gradient_(logits, torch.tensor(labels), torch.tensor([[1.0, 0, 0, -1]] * len(labels)), 0.0)
    assert logits.sum(1).tolist() == is_here
