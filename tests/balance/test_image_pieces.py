"""The plans that cut images, and the batches of their windows."""

import numpy as np
import pytest

from pymmperf.balance.encoder.attention import batch_by_length
from pymmperf.balance.encoder.pieces import Geometry, plan_runs


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_cell_has_one_rank_and_windows_stay_whole(ranks, window):
    random, cuts = np.random.default_rng(ranks), 0
    for count in (1, 1, 2, 3, 5, 8, 20):
        shapes, owners = random.integers(1, 40, (count, 2)), np.sort(random.integers(ranks, size=count))
        costs = shapes.prod(1) * (1 + shapes.prod(1) / 2000)
        runs, loads = plan_runs(Geometry(2, window, 1, 8), shapes, costs, owners, ranks, 0, 0), np.zeros(ranks)
        for image, shape in enumerate(shapes):
            own, side = runs.select(runs.images == image), window or 1
            assert own.lengths.min() > 0 and own.starts.tolist() == [0, *own.lengths.cumsum()[:-1]]
            by_cell = np.repeat(own.ranks, own.lengths).reshape(shape)
            corners = by_cell[::side, ::side].repeat(side, 0).repeat(side, 1)
            assert np.array_equal(by_cell, corners[: shape[0], : shape[1]])
            loads += np.bincount(by_cell.ravel(), minlength=ranks) * costs[image] / shape.prod()
            cuts += len(set(own.ranks)) - 1
        assert loads.max() <= 1.04 * loads.mean() + 2 * 2 * (window or 1) ** 2
    assert cuts >= ranks


@pytest.mark.parametrize(
    ("move_cost", "key_cost", "cells"), [(0.01, 0.01, [640, 640]), (5, 0, [1280, 0]), (0, 5, [1280, 0])]
)
def test_an_image_is_cut_only_where_that_pays(move_cost, key_cost, cells):
    shapes, costs, owners = np.array([[32, 40]]), np.array([1280.0]), np.array([0])
    runs = plan_runs(Geometry(2, 4, 1, 8), shapes, costs, owners, 2, move_cost, key_cost)
    assert np.bincount(runs.ranks, runs.lengths, 2) == pytest.approx(cells, abs=32)


def test_short_segments_share_calls_and_long_ones_are_never_padded():
    lengths = np.array([64] * 20 + [48, 32, 40, 1000, 999, 1000])
    assert [lengths[each].tolist() for each in batch_by_length(lengths)] == [[64] * 20, [48, 32, 40], [1000] * 2, [999]]
