"""The `estimate` command: what `patch_model` would gain on a model and a data set, without running either."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from pymmperf._utils.text import printable
from pymmperf.cli.arguments import MAX_RANKS, integer
from pymmperf.cli.estimate import report
from pymmperf.cli.estimate.costs import Costs, Training
from pymmperf.cli.estimate.data_set import read_data_set, with_progress
from pymmperf.cli.estimate.files import DataFile
from pymmperf.cli.estimate.model import describe_model, load_config, load_processor
from pymmperf.cli.estimate.samples import Sizer, pack
from pymmperf.cli.estimate.steps import Job, Simulation, draw_batches
from pymmperf.cli.plot import check_plot, save_step_plot

_MAX_ROWS, _USUAL_ROWS = 1 << 22, 1 << 16
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="only its config and processor are read")
    add("--data", type=Path, nargs="+", action="extend", required=True, metavar="FILE", help="JSON, JSONL or Parquet")
    add("--ranks", type=integer(1, MAX_RANKS), required=True, metavar="N", help="data-parallel ranks")
    add("--micro-batch", type=integer(1, _MAX_ROWS), required=True, metavar="M", help="rows in a rank's batch")
    add("--json", action="store_true", help="print the results as JSON, with every record that was left out")
    add("--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf")

    add = parser.add_argument_group("data").add_argument
    add("--image-root", type=Path, metavar="FOLDER", help="where image paths start (default: each file's folder)")
    add(
        "--max-pixels",
        type=integer(1, 1 << 32),
        metavar="N",
        help="larger images are shrunk (default: the processor's)",
    )
    add("--max-length", type=integer(1, 1 << 30), metavar="TOKENS", help="longer samples are cut")
    add("--packing", action="store_true", help="the trainer packs samples into rows of --max-length")
    add("--labels", choices=("answers", "all"), default="answers", help="the text with a loss (default: answers)")
    add("--samples", type=integer(1, 1 << 30), default=4096, metavar="N", help="records to read (default: 4096)")
    add("--in-order", action="store_true", help="take the first records as they come, with no shuffling")
    add("--steps", type=integer(1, 100_000), metavar="S", help="steps to draw (default: up to 256, by their size)")
    add("--seed", type=integer(0, 2**64 - 1), default=0, help="of the draws (default: 0)")

    add = parser.add_argument_group("training").add_argument
    add("--train", choices=("all", "decoder", "lora"), default="all", help="the last two freeze the encoder")
    add("--accumulation", type=integer(1, 4096), default=1, metavar="K", help="micro-batches a step (default: 1)")
    add("--checkpointing", action="store_true", help="every block is computed again in the backward pass")
    add("--attention", choices=("sdpa", "flash"), default="sdpa", help="(default: sdpa)")
    add("--dtype", choices=_DTYPES, default="bf16", help="of the activations (default: bf16)")
    add("--device", choices=("accelerator", "cpu"), default="accelerator", help="what the job will run on")


def run(options: argparse.Namespace) -> None:
    """Estimate the speed-up and the memory that patch_model gives a model on a data set."""
    _check(options)
    try:
        result = _estimate(options)
    except ModuleNotFoundError as error:
        raise ValueError(f"estimate needs {error.name}, which comes with pymmperf's `estimate` extra") from None
    print(json.dumps(result, indent=2) if options.json else "\n".join(map(printable, report.as_lines(result))))
    if options.plot is not None:
        variants = {report.label_of(name): each for name, each in result["variants"].items()}
        steps = {name: {report.PARTS[k]: x for k, x in each["parts"].items()} for name, each in variants.items()}
        title = f"{Path(options.model).name} on {options.data[0].name}, {options.ranks:,} × {options.micro_batch:,}"
        save_step_plot(
            options.plot, steps, [x["activation_bytes"] / 2**30 for x in variants.values()], printable(title)
        )


def _check(options: argparse.Namespace) -> None:
    if options.packing and options.max_length is None:
        raise ValueError("--packing needs --max-length, the length of a packed row")
    if (rows := options.ranks * options.micro_batch * options.accumulation * (options.steps or 1)) > _MAX_ROWS:
        raise ValueError(
            f"--ranks, --micro-batch, --accumulation and --steps make {rows:,} rows; the limit is {_MAX_ROWS:,}"
        )
    if options.image_root is not None and not options.image_root.is_dir():
        raise ValueError(f"--image-root must be a folder, got {options.image_root}")
    if options.plot is not None:
        check_plot(options.plot)


def _estimate(options: argparse.Namespace) -> dict[str, Any]:
    files = [DataFile(path) for path in options.data]
    model = describe_model(options.model, config := load_config(options.model))
    processor = load_processor(options.model, config, options.max_pixels)
    sizer = Sizer(processor, config, options.labels == "all", options.max_length)
    data = read_data_set(files, sizer, options.image_root, options.samples, options.seed, options.in_order)
    rows = pack(data.samples, options.max_length) if options.packing else data.samples

    job = Job(options.ranks, options.micro_batch, options.accumulation)
    size = job.ranks * job.micro_batch * job.accumulation
    is_ordered = options.in_order and not options.packing
    steps = options.steps or max(1, min(256, (len(rows) if is_ordered else _USUAL_ROWS) // size))
    dtype, is_cpu = _DTYPES[options.dtype], options.device == "cpu"
    training = Training(options.train, options.checkpointing, options.attention, dtype, is_cpu)
    simulation = Simulation(Costs(model, training), job)
    batches = draw_batches(rows, job, steps, None if is_ordered else options.seed)
    variants = report.describe_variants(*simulation.run(with_progress(batches, "Planning", steps * job.accumulation)))

    described = report.describe_data(data, rows, sizer.truncated)
    settings = ("train", "checkpointing", "attention", "dtype", "device", "in_order", "seed")
    return {
        "format_version": report.FORMAT_VERSION,
        "model": {"name": options.model, "class": type(model.module).__name__, "has_chat_template": sizer.has_template},
        "job": {**job._asdict(), "steps": steps, **{name: getattr(options, name) for name in settings}},
        "data": described,
        "variants": variants,
        "advice": report.advise(variants, simulation.skipped, described["is_packed"], job.accumulation),
    }
