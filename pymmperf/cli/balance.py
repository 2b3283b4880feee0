"""The `balance` command: its options and its table."""

import argparse
import re
from dataclasses import fields
from pathlib import Path

import numpy as np

from pymmperf._utils.text import printable
from pymmperf.balance.costs import PATCHES_AT_EQUAL_COST, CostModel
from pymmperf.cli.arguments import MAX_RANKS, integer
from pymmperf.cli.headers import ROLES
from pymmperf.cli.patches import PatchGrid
from pymmperf.cli.plot import check_plot, save_plot
from pymmperf.cli.prediction import Prediction, default_steps, predict
from pymmperf.cli.size_lists import SizeList, read_size_list
from pymmperf.ops.checks import IntArray

_MAX_ITEMS_PER_STEP, _MAX_ITEMS_IN_ALL_STEPS = 1 << 22, 1 << 28
_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
_HEADINGS = ("Ranks", "Steps", "Before", "After", "Best possible", "Speed-up", "Rows moved")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sizes", type=Path, metavar="SIZES.csv", help="width and height columns, or a length column")
    add("--ranks", type=_ranks, nargs="+", action="extend", required=True, metavar="N", help="such as 8 64 or 8,64")
    add("--per-rank", type=integer(1, _MAX_ITEMS_PER_STEP), required=True, metavar="K", help="items a rank and step")
    add("--steps", type=integer(1, 100_000), metavar="S", help="steps to draw (default: up to 500, by their size)")
    add("--seed", type=integer(0, 2**64 - 1), default=0, help="of the draws (default: 0)")
    add("--plot", type=Path, metavar="FILE", help="also draw the table, as .png, .svg or .pdf")

    add = parser.add_argument_group("columns", "By name or by number from 1, for unusual headers.").add_argument
    for role in ROLES:
        add(f"--{role}-column", type=str.strip, metavar="COLUMN")
    add("--separator", choices=_SEPARATORS, help="between the cells (default: detected)")
    add("--quotes", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells, or are plain text")

    add = parser.add_argument_group("work", "The defaults are for Qwen2.5-VL's encoder.").add_argument
    for option, maximum, meaning in (
        ("--cell-size", 10_000, f"pixels on a side of a cell (default: {PatchGrid.cell_size})"),
        ("--max-cells", 10**8, f"larger images are shrunk to this (default: {PatchGrid.max_cells})"),
        ("--patches-per-cell", 1024, f"(default: {PatchGrid.patches_per_cell})"),
    ):
        add(option, type=integer(1, maximum), metavar="N", help=meaning)
    default = f"1/{PATCHES_AT_EQUAL_COST}"
    add("--quadratic", type=_factor, default=default, metavar="Q", help=f"p rows cost p + Q*p*p (default: {default})")


def run(options: argparse.Namespace) -> None:
    """Predict what balancing gains on a list of image sizes or sequence lengths."""
    rank_counts = list(dict.fromkeys(count for counts in options.ranks for count in counts))
    _check_size(max(rank_counts), options.per_rank, options.steps)
    if options.plot is not None:
        check_plot(options.plot)
    separator = _SEPARATORS.get(options.separator)
    size_list = read_size_list(options.sizes, _column_choices(options), separator=separator, quotes=options.quotes)
    lengths, cost = _lengths(size_list, options), CostModel(quadratic=options.quadratic)

    print(_description(options.sizes, size_list, lengths))
    if skipped := size_list.skipped_lines:
        lines = ", ".join(map(str, skipped[:5])) + (f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else "")
        print(f"Skipped as titles or comments: line {lines}. To keep a row that starts with #, quote its first cell.")
    formula = f"p + p^2/{1 / cost.quadratic:g}" if cost.quadratic else "p"
    print(f"{options.per_rank:,} per rank; p rows cost {formula}. Loads are the busiest rank's over the mean.\n")
    print(_line(_HEADINGS), flush=True)
    predictions = []
    for ranks in rank_counts:
        steps = options.steps or default_steps(ranks * options.per_rank)
        predictions.append(
            predict(lengths, cost, ranks=ranks, per_rank=options.per_rank, steps=steps, seed=options.seed)
        )
        print(_line(_cells(predictions[-1])), flush=True)
    print("\nAssumes random batches and time in proportion to cost; encoder only, exchange time not counted.")
    if options.plot is not None:
        save_plot(
            options.plot, predictions, f"Balancing {printable(options.sizes.name)}, {options.per_rank:,} per rank"
        )


def _check_size(ranks: int, per_rank: int, steps: int | None) -> None:
    if ranks > MAX_RANKS:
        raise ValueError(f"--ranks must be at most {MAX_RANKS:,}, got {ranks:,}")
    if (items := ranks * per_rank) > _MAX_ITEMS_PER_STEP:
        raise ValueError(
            f"--ranks {ranks} with --per-rank {per_rank} makes {items:,} items a step; "
            f"the limit is {_MAX_ITEMS_PER_STEP:,}"
        )
    if steps is not None and steps * items > _MAX_ITEMS_IN_ALL_STEPS:
        raise ValueError(f"--steps must be at most {_MAX_ITEMS_IN_ALL_STEPS // items:,} for steps of {items:,} items")


def _column_choices(options: argparse.Namespace) -> dict[str, str]:
    choices = {role: name for role in ROLES if (name := getattr(options, f"{role}_column"))}
    if "length" in choices and len(choices) > 1:
        raise ValueError("--length-column cannot be combined with --width-column or --height-column")
    return choices


def _lengths(size_list: SizeList, options: argparse.Namespace) -> IntArray:
    grid = {field.name: value for field in fields(PatchGrid) if (value := getattr(options, field.name)) is not None}
    if size_list.sizes.shape[1] == 2:
        return PatchGrid(**grid).count(size_list.sizes)
    if grid:
        raise ValueError(f"--{next(iter(grid)).replace('_', '-')} is for images, but {options.sizes} holds lengths")
    if not size_list.sizes.any():
        raise ValueError(f"every length in {options.sizes} is 0, so there is no work to balance")
    return size_list.sizes[:, 0]


def _description(path: Path, size_list: SizeList, lengths: IntArray) -> str:
    """Say how the file was understood, so that a wrong column shows."""
    columns = size_list.columns
    kind, unit = ("images", "patches") if len(columns.indices) == 2 else ("lengths", "rows")
    source = " and ".join([repr(name) for name in columns.names] or [f"column {i + 1}" for i in columns.indices])
    spread = f"{lengths.min():,} to {lengths.max():,} {unit}, mean {np.mean(lengths):,.0f}"
    return f"{printable(path.name)}: {len(lengths):,} {kind} from {source}; {spread}."


def _cells(row: Prediction) -> tuple[str, ...]:
    loads = (f"{load:.3f}" for load in (row.before, row.after, row.best))
    return f"{row.ranks:,}", f"{row.steps:,}", *loads, f"{row.speed_up:.2f}x", f"{row.moved_share:.1%}"


def _line(cells: tuple[str, ...]) -> str:
    return "  ".join(cell.rjust(max(7, len(heading))) for cell, heading in zip(cells, _HEADINGS, strict=True))


def _ranks(text: str) -> list[int]:
    # "64,512" is a list, but "16,384" and "1,000" are more likely to be one number.
    for first, second in re.findall(r"(?<!\d)(?=(\d{1,3}),(\d{3})(?!\d))", text):
        joined = int(first + second)
        if second.startswith("0") or joined.bit_count() == 1 or (joined % 256 == 0 and joined <= MAX_RANKS):
            raise argparse.ArgumentTypeError(f"{first},{second} is ambiguous; write {first}{second}, or use a space")
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"\d{1,20}", part) and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"expected whole numbers from 1 to {MAX_RANKS}, got {text!r}")
    return [int(part) for part in parts]


def _factor(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = -1.0
    if not 0 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1e9, such as 0.001 or 1/7680, got {text!r}")
    return value
