"""That the token benchmark counts what it says. Nothing here depends on a timing."""

import json
from itertools import chain

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench import harness, pictures, prefixes, token_step
from bench.image_sizes import synthetic_sizes
from bench.tokens import job, measures, samplers
from bench.tokens.__main__ import ratios
from bench.tokens.work import StockWork, executed_work, mark_parts, products_skipped
from tests.support.helpers import run_python
from tests.support.ranks import on_ranks

SAMPLES = [job.Sample(0, ((5, 3), (2, 2)), 4, 6), job.Sample(1, (), 3, 2)]


@pytest.mark.parametrize("name, encoder, head", [("3B", 0.92, 1 / 9), ("7B", 0.39, 1 / 12)])
def test_the_miniatures_keep_the_real_models_shares(name, encoder, head):
    work = StockWork(job.make_model(name)).per_token
    assert work.encoder / work.decoder == pytest.approx(encoder, rel=0.25)
    assert work.head / work.decoder == pytest.approx(head, rel=0.05)


def test_the_profilers_count_equals_the_closed_form_with_and_without_the_products():
    model, batch = mark_parts(job.make_model("7B")), job.collate(SAMPLES)
    stock = StockWork(model)
    assert executed_work(lambda: model(**batch).loss.backward()) == pytest.approx(stock.padded(SAMPLES), 1e-4)
    with products_skipped():
        assert executed_work(lambda: model(**batch).loss.backward()) == pytest.approx(stock.padded(SAMPLES), 1e-4)
        alone = executed_work(lambda: sum(job.useful_loss(model, job.collate([x])) for x in SAMPLES).backward())
    assert alone == pytest.approx(stock.useful(SAMPLES), 1e-4)


def test_the_count_agrees_with_torchs_own_counter():
    model, batch = mark_parts(job.make_model("7B")), job.collate(SAMPLES)
    with sdpa_kernel(SDPBackend.MATH):  # That counter does not know the CPU's fused attention.
        with FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        assert 2 * sum(executed_work(lambda: model(**batch).loss.backward())) == counter.get_total_flops()


def test_useful_work_gives_the_stock_loss():
    model = job.make_model("7B")
    alone = sum(job.useful_loss(model, job.collate([sample])) for sample in SAMPLES)
    torch.testing.assert_close(alone / sum(sample.answer for sample in SAMPLES), model(**job.collate(SAMPLES)).loss)


def test_a_shared_prompt_takes_under_two_sevenths_of_the_stock_work():
    stock, ours = (prefixes.work_of(prefixes.make_model(x), prefixes.make_batch(True)) for x in ("stock", "both"))
    assert 3.5 * ours <= stock


def test_the_ratios():
    useful, executed = np.array([[[1, 2, 0], [3, 2, 0]]]), np.array([[[1, 6, 1], [3, 2, 0]]])
    assert ratios(executed, useful) == {"decoder": 3, "whole step": 2, "part by part": 2.5}


@pytest.mark.parametrize("sampler", [job.as_drawn, samplers.length_grouped, samplers.rebalanced, samplers.packed])
def test_each_sampler_gives_every_sample_once(sampler):
    samples = job.draw_samples(64, synthetic_sizes())
    assert sorted(chain(*chain(*sampler(samples, 1, 4)))) == samples
    assert {len(step) for step in sampler(samples, 4, 2)} == {4}


@on_ranks(2)
def test_the_bytes_of_ulysses_are_those_of_a_real_call():
    sample = job.Sample(0, (), 1, 31)
    sent = measures.bytes_sent("3B", [[[sample]] * 2], cp_group=dist.group.WORLD)
    assert 1 <= 2 * sent / measures.min_ulysses_bytes(job.make_model("3B").config, sample.length, 2) < 1.05


@on_ranks(2)
def test_the_timed_cases_run_and_the_peak_is_read():
    for case in (token_step._long_tailed("7B", np.array([[56, 56]])), token_step._uniform("7B")):
        assert harness.seconds_per_call(case.contenders[case.baseline]) > 0
    assert measures.peak_bytes("7B", "balance_tokens", [SAMPLES, SAMPLES]) > 0


def test_the_command_prints_tables_and_writes_what_the_picture_needs(tmp_path):
    (sizes := tmp_path / "mine.csv").write_text("width,height\n640,480\n100,90\n")
    options = "--model", "7B", "--shape", 2, 2, "--samples", 8, "--no-memory", "--image-sizes", sizes
    printed = run_python("-m", "bench.tokens", *options, "--output", tmp_path / "work.json").stdout
    results = json.loads((tmp_path / "work.json").read_text())
    found = results["shapes"][0]["ratios"]
    assert results["format_version"] == 1 and all(name in printed for name in found)
    assert 0.999 < found["balance_tokens"]["decoder"] < found["stock"]["decoder"] == found["default patch"]["decoder"]
    pictures.token_balance(results).savefig(tmp_path / "picture.png")
