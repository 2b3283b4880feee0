"""The pictures of `pymmperf balance` and `estimate`. matplotlib is optional, so it is imported on use."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pymmperf.cli.prediction import Prediction

_SUFFIXES = (".png", ".svg", ".pdf")
_BEFORE, _AFTER, _INK = "#d55e00", "#0072b2", "#222222"
_PARTS = ("#56b4e9", _AFTER, "#009e73", "#e69f00", _BEFORE, "#bbbbbb")
_MAX_LABELLED = 8


def check_plot(path: Path) -> None:
    """Find what would stop `save_plot`, before any work is done."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, got {str(path)!r}")
    if os.path.isdir(path):
        raise ValueError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")
    _figure_class()


def save_plot(path: Path, predictions: Sequence[Prediction], title: str) -> None:
    count = len(predictions)
    places, labelled = range(count), count <= _MAX_LABELLED
    figure = _figure_class()(figsize=(11, 4.4), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.15)
    figure.suptitle(title, parse_math=False, fontweight="bold")
    loads, gains = figure.subplots(1, 2, width_ratios=(3, 2))

    handles = []
    for shift, name, colour in ((-0.2, "before", _BEFORE), (0.2, "after", _AFTER)):
        heights = [getattr(row, name) for row in predictions]
        handles.append(loads.bar([x + shift for x in places], heights, 0.4, color=colour, label=name.capitalize()))
        if labelled:
            loads.bar_label(handles[-1], fmt="%.2f", padding=2, fontsize=9)
    edges = [x - 0.44 for x in places], [x + 0.44 for x in places]
    handles.append(loads.hlines([row.best for row in predictions], *edges, color=_INK, label="Best possible"))
    loads.legend(handles=handles, loc="upper left", ncols=3, frameon=False)
    loads.set_title("Busiest rank's load over the mean")

    bars = gains.bar(places, [row.speed_up for row in predictions], 0.6, color=_AFTER)
    if labelled:
        gains.bar_label(bars, fmt="%.2f×", padding=2, fontsize=9)
    gains.axhline(1, color=_INK, linewidth=0.8, linestyle=":")
    gains.set_title("Encoder speed-up, without exchange time")

    for axes in (loads, gains):
        axes.set_xticks(places, [f"{row.ranks:,}" for row in predictions], rotation=0 if labelled else 90)
        axes.set_xlabel("Ranks")
        axes.set_xlim(-0.6 - max(0, 3 - count) / 2, count - 0.4 + max(0, 3 - count) / 2)
        axes.margins(y=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def save_step_plot(path: Path, steps: Mapping[str, Mapping[str, float]], memory: Sequence[float], title: str) -> None:
    """Each step maps its parts to their shares of the first step's time. `memory` has each one's GiB."""
    figure = _figure_class()(figsize=(11, 1.8 + 0.55 * len(steps)), layout="constrained")
    figure.suptitle(title, parse_math=False, fontweight="bold")
    times, peaks = figure.subplots(1, 2, width_ratios=(3, 1), sharey=True)
    totals = [0.0] * len(steps)
    for part, colour in zip(next(iter(steps.values())), _PARTS, strict=True):
        widths = [step[part] for step in steps.values()]
        bars = times.barh(list(steps), widths, 0.6, left=totals, color=colour, label=part)
        totals = [total + width for total, width in zip(totals, widths, strict=True)]
    times.bar_label(bars, [f"{1 / total:.2f}×" for total in totals], padding=3)
    peaks.bar_label(peaks.barh(list(steps), memory, 0.6, color=_AFTER), fmt="%.2f", padding=3)
    times.invert_yaxis()
    for axes, label in ((times, "Share of the stock step, and the speed-up"), (peaks, "Activations, GiB")):
        axes.set_title(label)
        axes.spines[["top", "right"]].set_visible(False)
    times.set_xlim(0, 1.1 * max(totals))
    peaks.set_xlim(0, 1.3 * max(memory))
    figure.legend(loc="outside lower center", ncols=len(_PARTS), frameon=False)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None


def _figure_class() -> Any:
    try:
        from matplotlib.figure import Figure  # Unlike pyplot, it never looks for a display.
    except ImportError as error:
        raise ValueError(
            f"--plot needs matplotlib, pymmperf's `plot` extra: pip install matplotlib ({error})"
        ) from None
    return Figure
