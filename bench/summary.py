"""`python -m bench report`: accelerators' result files as Markdown tables and as a plot."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench.device_cases import COPY_BASELINE, COPY_CEILING, LOSS_BASELINE, PRODUCT_CEILING
from bench.device_exchanges import EXCHANGE_BASELINE
from bench.device_step import STEP_BASELINE
from bench.log_probs import LOG_PROB_BASELINE
from bench.peers import DISAGREES
from bench.report import FORMAT_VERSION, duration
from pymmperf.cli.plot import check_plot

_MISSING = "not measured"
_TITLES = {
    COPY_BASELINE: "Segment copy: time over a clone",
    LOSS_BASELINE: "Loss: time over its three products",
    LOG_PROB_BASELINE: "Log-probabilities and entropy: time over their four products",
    EXCHANGE_BASELINE: "Exchange: time over the bare collective",
    STEP_BASELINE: "Training step: time over the stock model's",
}
_WITH_MEMORY = LOSS_BASELINE, LOG_PROB_BASELINE, STEP_BASELINE
_COLOURS = (
    "#0072b2",
    "#56b4e9",
    "#d55e00",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#777777",
    "#f0e442",
    "#000000",
    "#882255",
)

Result = dict[str, Any]


class Run(NamedTuple):
    card: str
    date: str
    torch_version: str
    selftest: str
    cases: dict[str, Result]


def read_run(path: Path) -> Run:
    try:
        content = json.loads(path.read_bytes())
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"its format_version is {version!r}, and this reads {FORMAT_VERSION}")
        device = content["device"]
        if device["type"] == "cpu" or "simulated" in device:
            raise ValueError("it was not measured on an accelerator")
        card = f"{device['generation']} ({device['name']})" if device["generation"] else device["name"]
        cases = {case["name"]: case for case in content["cases"]}
        run = Run(card, content["date"][:10], content["versions"]["torch"], content.get("selftest", "not run"), cases)
        markdown([run])  # Reads every field, so that a missing one is reported with the file's name.
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a result file: {error!r}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be used: {error}") from None
    return run


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heading), *lines[1:]]) + "\n"


def _rows(case: Result) -> dict[str, Result]:
    return {row["name"]: row for row in case["contenders"]}


def _family(runs: Sequence[Run], baseline: str) -> tuple[list[tuple[Run, Result]], list[str]]:
    """The cases with that baseline, each for all cards in turn, and the contenders that ran, or failed to."""
    titles = dict.fromkeys(name for run in runs for name, case in run.cases.items() if case["baseline"] == baseline)
    cases = [(run, run.cases[title]) for title in titles for run in runs if title in run.cases]
    timed = [name for _, case in cases for name in _rows(case) if name != baseline]
    failed = [name for _, case in cases for name in case["facts"] if _says(case, name, "failed")]
    return cases, list(dict.fromkeys(timed + failed))


def _says(case: Result, name: str, verdict: str) -> bool:
    return str(case["facts"].get(name)).startswith(verdict)


def _cell(case: Result, name: str) -> str:
    if (row := _rows(case).get(name)) is None:
        return "failed" if _says(case, name, "failed") else _MISSING
    memory = f", {row['peak_bytes'] / 2**20:,.0f}" if case["baseline"] in _WITH_MEMORY else ""
    return f"{row['ratio_to_baseline']:.2f}{memory}" + (f" ({DISAGREES})" if _says(case, name, DISAGREES) else "")


def _ceiling(run: Run, name: str, unit: str) -> str:
    return f"{run.cases[name]['facts'][unit]:,.0f} {unit}" if name in run.cases else _MISSING


def markdown(runs: Sequence[Run]) -> str:
    ceilings = (COPY_CEILING, "GB/s"), (PRODUCT_CEILING, "TFLOP/s")
    cards = [
        [run.card, run.date, run.torch_version, run.selftest, *(_ceiling(run, *which) for which in ceilings)]
        for run in runs
    ]
    parts = [_table(["Card", "Date", "torch", "Selftest", "Copy, read and written", "bf16 product"], cards)]
    for baseline, title in _TITLES.items():
        cases, names = _family(runs, baseline)
        rows = [
            [run.card, case["name"], duration(_rows(case)[baseline]["median_seconds"])]
            + [_cell(case, name) for name in names]
            for run, case in cases
        ]
        if rows:
            parts.append(title + (", then peak MiB.\n" if baseline in _WITH_MEMORY else ".\n"))
            parts.append(_table(["Card", "Case", baseline, *names], rows))
    return "\n".join(parts)


def save_plot(path: Path, runs: Sequence[Run]) -> None:
    """A row of panels for each card. A peer that disagrees is hatched."""
    from matplotlib.figure import Figure

    titles = {baseline: title for baseline, title in _TITLES.items() if _family(runs, baseline)[0]} or _TITLES
    figure = Figure(figsize=(7.5 * len(titles), 5.5 * len(runs)), layout="constrained")
    for run, panels in zip(runs, figure.subplots(len(runs), len(titles), squeeze=False), strict=True):
        for axes, (baseline, title) in zip(panels, titles.items(), strict=True):
            cases = [case for _, case in _family([run], baseline)[0]]
            names = [name for name in _family([run], baseline)[1] if any(name in _rows(case) for case in cases)]
            axes.set_title(f"{run.card}\n{title}" if cases else f"{run.card}\n{title}: {_MISSING}", parse_math=False)
            for position, name in enumerate(names):
                timed = [(index, case) for index, case in enumerate(cases) if name in _rows(case)]
                bars = axes.barh(
                    [index - 0.4 + 0.8 * (position + 0.5) / len(names) for index, _ in timed],
                    [_rows(case)[name]["ratio_to_baseline"] for _, case in timed],
                    0.8 / len(names),
                    color=_COLOURS[position % len(_COLOURS)],
                    hatch=["//" if _says(case, name, DISAGREES) else "" for _, case in timed],
                    label=name,
                )
                axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            axes.set_yticks(range(len(cases)), [case["name"] for case in cases], fontsize=8)
            axes.invert_yaxis()
            axes.margins(x=0.1)
            axes.axvline(1, color="#222222", linewidth=0.8, linestyle=":")
            axes.spines[["top", "right"]].set_visible(False)
            if names:
                axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.06), ncols=3, frameon=False, fontsize=8)
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench report", description="Tabulate accelerators' results.")
    parser.add_argument("files", type=Path, nargs="+", metavar="JSON", help="written by `python -m bench --device`")
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw them, as .png, .svg or .pdf")
    options = parser.parse_args(argv)
    try:
        if options.plot:
            check_plot(options.plot)
        runs = [read_run(path) for path in options.files]
    except ValueError as error:
        parser.error(str(error))
    print(markdown(runs), end="")
    if options.plot:
        save_plot(options.plot, runs)
