"""The tables of docs/results.md. Each is a list of rows, of which the first is the header."""

import numpy as np
from figures import gain_of, over_seeds
from parts import Results
from real_data import SETTINGS

Table = list[list[str]]

NAMES = {
    "pooled": "Pooled (stock TRL)",
    "uniform": "Uniform",
    "sweep": "Sweep",
    "soup": "Soup",
    "nash": "Nash",
    "worst_group": "Worst group",
    "gdpo": "`normalize_then_sum` (GDPO)",
    "cgao": "CGAO",
    "hindsight": "Hindsight",
    "adamw": "AdamW",
    "muon": "Muon",
}


def table_of(part: str, results: Results) -> Table:
    if part in SETTINGS:
        return _on_real_data(results, SETTINGS[part].has_folds)
    if "alone" in results:
        return _on_rewards(results)
    return _optimisers(results) if part == "optimisers" else _simulated(results)


def _on_real_data(results: Results, are_folds: bool) -> Table:
    names = list(results["cgao"][0]["gain"])

    def row(method: str, runs: list[dict]) -> list[str]:
        gains = np.array([list(run["gain"].values()) for run in runs])
        cells = [gain_of(name, runs, are_folds).text(3, "+") for name in names]
        summaries = [f"{own.mean():+.3f}".replace("-", "−") for own in (gains.min(axis=1), gains)]
        return [NAMES[method], *cells, *summaries, f"{(gains > 0).all(axis=1).sum()} of {len(runs)}"]

    return [["", *names, "Worst", "Mean", "Runs in which all gain"], *(row(*entry) for entry in results.items())]


def _on_rewards(results: Results) -> Table:
    alone = {name: gain for run in results["alone"] for name, gain in run["gain"].items()}

    def row(method: str, runs: list[dict]) -> list[str]:
        normalised = np.array([[run["gain"][name] / gain for name, gain in alone.items()] for run in runs])
        figures = [*normalised.T, normalised.min(axis=1), normalised.mean(axis=1)]
        return [
            NAMES[method],
            *(over_seeds(own).text(2) for own in figures),
            f"{np.mean([run['kl'] for run in runs]):.1f}",
        ]

    header = [
        "Normalised gain",
        *(f"{name} (alone {gain:+.2f})" for name, gain in alone.items()),
        "Worst",
        "Mean",
        "KL",
    ]
    return [header, *(row(method, runs) for method, runs in results.items() if method != "alone")]


def _optimisers(results: Results) -> Table:
    def row(method: str, runs: list[dict]) -> list[str]:
        validation = [[run["validation"][f"gain/{name}"] for name in run["gain"]] for run in runs]
        test = [list(run["gain"].values()) for run in runs]
        return [NAMES[method], *(over_seeds(np.min(own, axis=1)).text(3, "+") for own in (validation, test))]

    return [["Worst gain", "Validation", "Test"], *(row(*entry) for entry in results.items())]


def _simulated(results: Results) -> Table:
    def row(method: str, seeds: list[list]) -> list[str]:
        figures = ([np.mean(list(map(summary, cases))) for cases in seeds] for summary in (np.min, np.mean))
        return [NAMES.get(method, method), *(over_seeds(own).text(3) for own in figures)]

    return [["", "Worst normalised gain", "Mean normalised gain"], *(row(*entry) for entry in results.items())]
