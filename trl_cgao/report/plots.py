"""Charts, as SVG for a page."""

import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import combinations
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..records import Record
from .history import curve, kept_step, mean_curve, progress_metric, training_curve, training_logs, validation_logs

# The palette of Okabe and Ito, whose colours colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_GREY = "#8a919c"
_STYLE: Any = {
    # Names are not parsed as formulas, and stay text in the SVG, so that the browser's fonts show any language.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "trl_cgao",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "legend.frameon": False,
}
_LONGEST_LABEL = 24


def _chart(draw: Callable[..., None]) -> Callable[..., Markup]:
    """Turn a function that draws on a figure into one that returns the figure as SVG."""

    @wraps(draw)
    def as_svg(*args: Any) -> Markup:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s)Glyph .* missing|Matplotlib currently does not support")
            draw(figure := Figure(figsize=(8, 2.7), layout="constrained"), *args)
            figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type"]))
        return Markup("<svg" + text.getvalue().partition("<svg")[2])

    return as_svg


@_chart
def over_time(figure: Figure, run: Record, metric: str) -> None:
    """Each stakeholder's `weight` or `gain`: as lines, or as rows of colour if there are many."""
    names, logs, axes = list(run["entitlements"]), training_logs(run), figure.subplots()
    curves = [curve(logs, f"{metric}/{name}") for name in names]
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(names) <= len(_COLOURS):
        lines = [axes.plot(*own, marker="." if len(own.steps) < 20 else "")[0] for own in curves]
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.set_ylabel(metric)
        figure.legend(lines, map(_label, names), loc="outside right upper")
        return
    values = np.array([own.values for own in curves])
    reach = np.nanmax(np.abs(values)) or 1
    colours = {"cmap": "Blues", "vmin": 0} if metric == "weight" else {"cmap": "RdBu", "vmin": -reach}
    mesh = axes.pcolormesh(np.r_[0, curves[0].steps], np.arange(len(names) + 1), values, vmax=reach, **colours)
    mesh.set_rasterized(True)
    axes.set_yticks(np.arange(len(names)) + 0.5, map(_label, names))
    axes.invert_yaxis()
    figure.colorbar(mesh, label=metric, aspect=2 * len(names))
    figure.set_figheight(0.9 + 0.17 * len(names))


@_chart
def learning_curves(figure: Figure, run: Record) -> None:
    axes, validation = figure.subplots(), mean_curve(validation_logs(run), progress_metric(run), run)
    axes.plot(*training_curve(run), label="training", marker="." if len(training_logs(run)) < 20 else "")
    if len(validation.steps):
        axes.plot(*validation, "o-", label="validation", markersize=4)
    if kept_step(run) != run["step"]:
        axes.axvline(kept_step(run), color=_GREY, linestyle="--", label="weights kept")
    axes.set(xlabel="step", ylabel=f"mean {progress_metric(run)}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")


@_chart
def frontier(figure: Figure, names: Sequence[str], runs: Sequence[Record]) -> None:
    """A sweep's gains: each two stakeholders against each other or, beyond three, a line for each run."""
    gains, errors = (
        np.array([[run[key][name] for name in names] for run in runs], float) for key in ("gains", "errors")
    )
    efficient = np.array([run["on_frontier"] for run in runs])
    colours = np.where(efficient, _COLOURS[0], _GREY)
    figure.set_figheight(4.2 if len(names) != 3 else 2.9)
    if len(names) > 3:
        axes = figure.subplots()
        for own, colour in zip(gains, colours, strict=True):
            axes.plot(own, "o-", color=colour, markersize=3, linewidth=1, alpha=0.7)
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.set_xticks(range(len(names)), map(_label, names), rotation=45, ha="right")
        axes.set_ylabel("gain")
        return
    pairs = list(combinations(range(len(names)), 2))
    for axes, (x, y) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.axvline(0, color=_GREY, linewidth=0.8)
        axes.errorbar(gains[:, x], gains[:, y], errors[:, y], errors[:, x], fmt="none", ecolor="#c9ced6")
        axes.scatter(gains[:, x], gains[:, y], c=colours, zorder=3)
        for number, point in enumerate(gains[:, [x, y]], start=1):
            axes.annotate(str(number), point, xytext=(4, 4), textcoords="offset points")
        axes.set(xlabel=f"gain of {_label(names[x])}", ylabel=f"gain of {_label(names[y])}")
        if len(names) == 2 and len(corners := gains[efficient & (gains > 0).all(axis=1)]):
            xs, ys = corners[corners[:, 0].argsort()].T
            axes.fill_between(np.r_[0, xs], np.r_[ys[0], ys], step="pre", alpha=0.15, linewidth=0)


def _label(name: str) -> str:
    line = "".join(character if character.isprintable() else " " for character in name)
    return line if len(line) <= _LONGEST_LABEL else f"{line[: _LONGEST_LABEL - 9]}…{line[-8:]}"
