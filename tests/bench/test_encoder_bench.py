"""The encoder benchmark's counted results. Nothing here depends on a timing."""

from unittest import mock

from bench import encoders, harness
from bench.image_sizes import synthetic_sizes
from pymmperf import use_backend
from tests.support.ranks import on_ranks


def test_a_fifth_of_the_calls_and_no_sync_in_a_block():
    images, counts = encoders.draw_images(2 * synthetic_sizes(), 0), []
    for is_packed in (False, True):
        model = encoders._model(depth=8, fullatt_block_indexes=[7], hidden_size=8, num_heads=1, intermediate_size=8)
        with use_backend("native"):
            counts.append(encoders.count_calls(model, encoders._encoder(model, is_packed), images))
    stock, ours = counts
    assert 0 < ours["outermost"] < ours["all"] and 5 * ours["outermost"] <= stock["outermost"]
    assert (stock["syncs"], ours["syncs"]) == (3 * 8, 0)


@on_ranks(2)
def test_the_timed_cases_run():
    with mock.patch.object(encoders, "_LARGE", (4, 8)), mock.patch.object(encoders, "_REAL_DEPTH", {}):
        for case in (encoders._one_large_image(), encoders._one_process([(2, 3)])):
            assert all(harness.seconds_per_call(run) > 0 for run in case.contenders.values())
