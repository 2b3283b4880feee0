"""The manual's pictures: `python -m bench.pictures bench-results.json docs/pictures`."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import pymmperf
from bench import image_sizes

_OURS, _MOVED, _OTHER = "#0072b2", "#e69f00", "#999999"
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
    parser.add_argument("results", type=Path, help="a result file of the CPU benchmark")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        figures = {"training-step": training_step(json.loads(options.results.read_bytes())), "balancing": balancing()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{options.results} cannot be used: {error}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(options.folder / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
