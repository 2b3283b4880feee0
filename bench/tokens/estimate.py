"""Compare `pymmperf estimate` with the counted work, or with the timed step, on the same batches of the job."""

import argparse
import io
import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import image_sizes, token_step
from bench.ranks import run_on_ranks
from bench.tokens import files, job, measures
from bench.tokens.work import StockWork
from pymmperf import cli

# From the benchmark's names to those of the estimate.
VARIANTS = {"stock": "stock", "default patch": "balance_encoder", "balance_tokens": "balance_tokens"}


def estimate(name: str, samples: Sequence[job.Sample], ranks: int, micro_batch: int, *more: str) -> dict[str, Any]:
    """What the command prints for these samples in this order, by variant."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        model, data = files.write_model(Path(folder), name), files.write_data_set(Path(folder, "job.json"), samples)
        options = f"--ranks {ranks} --micro-batch {micro_batch} --in-order --dtype fp32 --device cpu --json".split()
        if cli.main(["estimate", "--model", str(model), "--data", str(data), *options, *more]):
            raise RuntimeError("the estimate failed")
    return json.loads(printed.getvalue())["variants"]


def work_by_variant(name: str, steps: Sequence[job.Step]) -> list[list[float]]:
    """This rank's counted work, [variants, steps]."""
    return [[sum(work) for work in measures.work_of(name, variant, steps)] for variant in VARIANTS]


def busiest_over_useful(name: str, steps: Sequence[job.Step], by_rank: Sequence[Any]) -> dict[str, float]:
    stock = StockWork(job.make_model(name))
    useful = sum(sum(stock.useful(batch)) for step in steps for batch in step) / len(by_rank)
    return dict(zip(VARIANTS.values(), np.max(by_rank, axis=0).sum(axis=1) / useful, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tokens.estimate", description=__doc__)
    parser.add_argument("--model", choices=job.MODELS, default="3B", help="whose shares of work (default: %(default)s)")
    parser.add_argument("--image-sizes", type=Path, metavar="CSV", help="width,height list (default: a synthetic one)")
    parser.add_argument("--micro-batch", type=int, choices=(1, 2, 4, 8), default=4, help="of the count on 4 ranks")
    parser.add_argument("--time", action="store_true", help="time 2 ranks × 4 instead, which needs two idle cores")
    options = parser.parse_args()
    sizes = image_sizes.read_sizes(options.image_sizes) if options.image_sizes else image_sizes.synthetic_sizes()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")

    if options.time:
        samples = job.draw_samples(2 * token_step.MICRO_BATCH * token_step.ROUNDS, sizes)
        expected, field = estimate(options.model, samples, 2, token_step.MICRO_BATCH), "speed_up"
        title, case = next(each for each in token_step.cases({"sizes": sizes}) if options.model in each[0])
        totals = {row["name"]: sum(row["samples_seconds"]) for row in case.measure(title, None)["contenders"]}
        found = {ours: totals["stock"] / totals[theirs] for theirs, ours in VARIANTS.items()}
    else:
        steps = job.as_drawn(samples := job.draw_samples(16 * options.micro_batch, sizes), 4, options.micro_batch)
        expected, field = estimate(options.model, samples, 4, options.micro_batch), "busiest_over_useful"
        found = busiest_over_useful(
            options.model, steps, run_on_ranks(partial(work_by_variant, options.model, steps), 4)
        )
    print(f"| {field} | Estimated | Measured | Error |\n|---|---|---|---|")
    for variant, value in found.items():
        estimated = expected[variant][field]
        print(f"| {variant} | {estimated:.3f} | {value:.3f} | {estimated / value - 1:+.1%} |")


if __name__ == "__main__":
    main()
