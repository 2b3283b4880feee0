"""The manual's pictures: `python -m bench.pictures bench-results.json docs/pictures`."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import pymmperf
from bench import image_sizes

_OURS, _MOVED, _OTHER, _IDLE = "#0072b2", "#e69f00", "#999999", "#dddddd"
_RANKS, _IMAGES_PER_RANK = 8, 8


def balancing() -> Figure:
    sizes = image_sizes.synthetic_sizes(_RANKS * _IMAGES_PER_RANK).tolist()
    patches = np.array([image_sizes.patches(*size) for size in sizes])
    costs, owners = image_sizes.cost(patches), np.arange(len(patches)) // _IMAGES_PER_RANK
    destinations = pymmperf.plan_balance(costs, owners, _RANKS, sizes=patches).destinations.numpy()
    shares, moves = costs * _RANKS / costs.sum(), destinations != owners
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, title, ranks in zip(panels, ("As loaded", "Balanced"), (owners, destinations), strict=True):
        loads = np.zeros(_RANKS)
        for image in np.argsort(moves, kind="stable"):
            rank, colour = ranks[image], _MOVED if moves[image] else _OURS
            axes.barh(rank, shares[image], left=loads[rank], color=colour, edgecolor="white")
            loads[rank] += shares[image]
        axes.axvline(loads.max(), color="black", linestyle="--", linewidth=1)
        axes.set(title=f"{title}: the busiest rank has {loads.max():.2f}×", xlabel="encoder cost over the mean")
    panels[0].set(ylabel="rank", yticks=range(_RANKS), ylim=(_RANKS - 0.4, -0.6))
    return figure


def _waiting(axes: Axes, title: str, useful: np.ndarray, executed: np.ndarray, wasted: str) -> None:
    ranks = range(len(executed))
    axes.barh(ranks, useful, color=_OURS, label="useful work")
    axes.barh(ranks, executed - useful, left=useful, color=_MOVED, label=wasted)
    axes.barh(ranks, executed.max() - executed, left=executed, color=_IDLE, label="waiting for the busiest rank")
    axes.axvline(executed.max(), color="black", linestyle="--", linewidth=1)
    axes.set(title=f"{title}: {executed.max():.2f}×", xlabel="multiply-adds over the mean useful work")


def token_balance(results: dict[str, Any]) -> Figure:
    """The step in which `balance_tokens` has its median gain, for the shape that is nearest to 4 ranks × 4."""
    shape = min(results["shapes"], key=lambda shape: abs(shape["ranks"] - 4) + abs(shape["micro_batch"] - 4))
    useful, stock, ours = (np.sum(shape["work"][name], 2) for name in ("useful", "stock", "balance_tokens"))
    step = np.argsort(stock.max(1) / ours.max(1))[(len(stock) - 1) // 2]
    useful, stock, ours = (work[step] / useful[step].mean() for work in (useful, stock, ours))
    figure = Figure(figsize=(9, 3.1), layout="constrained")
    before, after = figure.subplots(1, 2, sharex=True, sharey=True)
    _waiting(before, "Stock", useful, stock, "padding, and logits without a label")
    # Tokens have changed ranks, so only the total of the useful work is known. Each rank is drawn with that share.
    _waiting(after, "balance_tokens=True", ours * min(1, useful.sum() / ours.sum()), ours, "")
    before.set(ylabel="rank", yticks=range(len(stock)), ylim=(len(stock) - 0.4, -0.6), xlim=(0, 1.03 * stock.max()))
    figure.legend(*before.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def training_step(results: dict[str, Any]) -> Figure:
    cases = [case for case in results["cases"] if case["name"].startswith("training step")]
    if not cases:
        raise ValueError('it has no "training step" cases')
    figure = Figure(figsize=(9, 0.4 + 1.4 * len(cases)), layout="constrained")
    panels = figure.subplots(len(cases), 2, sharex="col", sharey="row", squeeze=False)
    for (time, memory), case in zip(panels, cases, strict=True):
        rows = case["contenders"][::-1]
        names, ratios = [row["name"] for row in rows], np.array([row["ratio_to_baseline"] for row in rows])
        colours = [_OURS if name == "patched" else _OTHER for name in names]
        quartiles = abs(np.array([row["ratio_quartiles"] for row in rows]).T - ratios)
        time.barh(names, ratios, xerr=quartiles, color=colours)
        time.set_title(case["name"], fontsize=9, loc="left")
        memory.barh(names, [row["peak_bytes"] / 2**20 for row in rows], color=colours)
    panels[-1][0].set_xlabel("time over stock, with quartiles")
    panels[-1][1].set_xlabel("peak MiB")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pictures", description=__doc__)
    parser.add_argument("results", type=Path, help="a result file of the CPU benchmark, or of `bench.tokens`")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        results = json.loads(options.results.read_bytes())
        if "shapes" in results:
            figures = {"token-balance": token_balance(results)}
        else:
            figures = {"training-step": training_step(results), "balancing": balancing()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} cannot be used: {error}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(options.folder / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
