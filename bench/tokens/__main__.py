"""Count the work, bytes and memory of `balance_tokens` and its peers. Nothing is timed, so ranks may share cores."""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pymmperf
from bench import image_sizes
from bench.ranks import run_on_ranks
from bench.tokens import job, measures, samplers
from bench.tokens.work import StockWork, Work

FORMAT_VERSION = 1
_EPOCH, _ACCUMULATION, _MEMORY_RANKS = 4096, 4, 4
_SHAPES = [(ranks, micro_batch) for ranks in (4, 8) for micro_batch in (1, 4, 8)]
# name: the usual sample, and the one that is 8 times as long
_LONG_SAMPLES = {
    "text": (job.Sample(0, (), 129, 64), job.Sample(1, (), 1032, 512)),
    "eight images": (job.Sample(0, ((8, 8),), 64, 64), job.Sample(1, ((8, 8),) * 8, 512, 512)),
    "one large image": (job.Sample(0, ((8, 8),), 64, 64), job.Sample(1, ((16, 32),), 519, 512)),
}
_on_ranks = partial(run_on_ranks, start_method="forkserver")


def _each(work: Callable[[list[job.Sample]], Work], steps: Sequence[job.Step]) -> np.ndarray:
    """[steps, ranks, parts]"""
    return np.array([[work(batch) for batch in step] for step in steps])


def ratios(executed: np.ndarray, useful: np.ndarray) -> dict[str, float]:
    """The busiest rank's work over the mean useful work, each summed over the steps. Both are [steps, ranks, parts]."""
    mean, decoder = useful.mean(1).sum(0), Work._fields.index("decoder")
    return {
        "decoder": executed[..., decoder].max(1).sum() / mean[decoder],
        "whole step": executed.sum(2).max(1).sum() / mean.sum(),
        # An exchange makes ranks wait between the parts, so a rank cannot make up in one for what it lacks in another.
        "part by part": executed.max(1).sum() / mean.sum(),
    }


def _peers(stock: StockWork, epoch: list[job.Sample], ranks: int, micro_batch: int) -> Iterator[tuple[str, Any]]:
    accumulating = partial(samplers.rebalanced, accumulation=_ACCUMULATION)
    for name, sampler, work, accumulation in (
        ("stock, whole epoch", job.as_drawn, stock.padded, 1),
        ("length-grouped", samplers.length_grouped, stock.padded, 1),
        ("rebalance", samplers.rebalanced, stock.padded, 1),
        ("rebalance, accumulating", accumulating, stock.padded, _ACCUMULATION),
        ("packed", samplers.packed, stock.packed, 1),
    ):
        steps = sampler(epoch, ranks, micro_batch)
        totals = [_each(x, steps).reshape(-1, accumulation, ranks, 3).sum(1) for x in (work, stock.useful)]
        size = sum(len(batch) for step in steps for batch in step) / len(steps) / ranks
        yield name, {**ratios(*totals), "samples a micro-batch": size}


def count(name: str, epoch: list[job.Sample], samples: int, ranks: int, micro_batch: int) -> dict[str, Any]:
    model, steps = job.make_model(name), job.as_drawn(epoch[:samples], ranks, micro_batch)
    stock = StockWork(model)

    by_rank, sent = zip(*_on_ranks(partial(measures.work_and_bytes, name, steps), ranks), strict=True)
    executed = {variant: np.stack([work[variant] for work in by_rank], 1) for variant in measures.VARIANTS}
    useful, in_closed_form = _each(stock.useful, steps), _each(stock.padded, steps)
    np.testing.assert_allclose(in_closed_form[:1], executed["stock"], 1e-3, err_msg="StockWork is out of date")
    executed["stock"] = in_closed_form
    tokens = sum(sample.length for step in steps for batch in step for sample in batch)
    own = {variant: ratios(work, useful) for variant, work in executed.items()}
    return {
        "ranks": ranks,
        "micro_batch": micro_batch,
        "ratios": own | dict(_peers(stock, epoch, ranks, micro_batch)),
        "bytes_over_ulysses": sum(sent) / measures.min_ulysses_bytes(model.config, tokens, ranks),
        "work": {"useful": useful.tolist(), **{variant: work.tolist() for variant, work in executed.items()}},
    }


def memory(name: str) -> dict[str, dict[str, int]]:
    """The fullest rank's peak, when each rank has one sample."""
    peaks: dict[str, dict[str, int]] = {}
    for content, (usual, long) in _LONG_SAMPLES.items():
        step = [[long], *[[usual]] * (_MEMORY_RANKS - 1)]
        peaks[content] = {
            variant: max(_on_ranks(partial(measures.peak_bytes, name, variant, step), _MEMORY_RANKS))
            for variant in measures.VARIANTS
        }
    return peaks


def _table(title: str, rows: dict[str, dict[str, str]]) -> str:
    columns = list(next(iter(rows.values())))
    lines = [[title, *columns], ["---"] * (1 + len(columns)), *([name, *row.values()] for name, row in rows.items())]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(results: dict[str, Any]) -> Iterator[str]:
    shapes = {f"{shape['ranks']} × {shape['micro_batch']}": shape for shape in results["shapes"]}
    for measure in ("decoder", "whole step", "part by part"):
        rows = {
            key: {name: f"{x[measure]:.2f}" for name, x in shape["ratios"].items()} for key, shape in shapes.items()
        }
        yield _table(f"Busiest rank over mean useful work, {measure}", rows)
    rows = {
        key: {
            "balance_tokens' bytes over Ulysses'": f"{shape['bytes_over_ulysses']:.2f}",
            "samples in a packed row": f"{shape['ratios']['packed']['samples a micro-batch']:.1f}",
        }
        for key, shape in shapes.items()
    }
    yield _table("Ranks × micro-batch", rows)
    rows = {
        content: {name: f"{peak / 2**20:.0f} ({peak / peaks['stock']:.2f})" for name, peak in peaks.items()}
        for content, peaks in results["peak_bytes"].items()
    }
    if rows:
        yield _table("Peak MiB (over stock), by what the long sample holds", rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tokens", description=__doc__)
    parser.add_argument("--model", choices=job.MODELS, default="3B", help="whose shares of work (default: %(default)s)")
    parser.add_argument("--image-sizes", type=Path, metavar="CSV", help="width,height list (default: a synthetic one)")
    parser.add_argument("--samples", type=int, default=128, help="profiled for each shape (default: %(default)s)")
    parser.add_argument(
        "--shape", type=int, nargs=2, action="append", metavar=("RANKS", "MICRO_BATCH"), help="may be repeated"
    )
    parser.add_argument("--no-memory", action="store_true", help="leave out the peaks of memory")
    parser.add_argument("--output", type=Path, help="also write the results, for `python -m bench.pictures`")
    options = parser.parse_args()
    shapes = options.shape or _SHAPES
    try:
        for ranks, micro_batch in shapes:
            if ranks < 2 or micro_batch < 1 or ranks * micro_batch > options.samples:
                raise ValueError(f"--shape {ranks} {micro_batch} needs at least 2 ranks, and one step within --samples")
        sizes = image_sizes.read_sizes(options.image_sizes) if options.image_sizes else image_sizes.synthetic_sizes()
        if options.output:
            options.output.open("a").close()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with pymmperf.use_backend("native"):
        pymmperf.active_backend()  # Builds once, before the ranks start.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would print two lines for each rank and step.
    multiprocessing.set_forkserver_preload([measures.__name__, "torch._dynamo"])

    epoch = job.draw_samples(max(_EPOCH, _ACCUMULATION * options.samples), sizes)
    results = {"format_version": FORMAT_VERSION, "model": options.model, "shapes": [], "peak_bytes": {}}
    try:
        for ranks, micro_batch in shapes:
            print(f"Counting {ranks} × {micro_batch}", file=sys.stderr)
            results["shapes"].append(count(options.model, epoch, options.samples, ranks, micro_batch))
        if not options.no_memory:
            results["peak_bytes"] = memory(options.model)
    finally:  # An interrupted run keeps what it has counted.
        if results["shapes"]:
            print(*tables(results), sep="\n")
            if options.output:
                options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
