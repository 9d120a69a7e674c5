"""The picture of docs/results.md and the README: each country's gain in each run."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from parts import Results
from tables import NAMES

_GAINED, _LOST = "#0072b2", "#d55e00"


def draw(results: Results, file: Path) -> None:
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    countries = sorted(results["pooled"][0]["gain"], key=results["pooled"][0]["gain"].get)
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (method, runs) in zip(panels, results.items(), strict=True):
        gains = np.array([[run["gain"][country] for country in countries] for run in runs])
        means = gains.mean(axis=0)
        axes.bar(countries, means, color=np.where(means > 0, _GAINED, _LOST))
        axes.plot(countries, gains.T, ".", color="black", markersize=3)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_title(NAMES[method], fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Gain on the test split")
    # The same results then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "study"}):
        figure.savefig(file, metadata={"Date": None})
