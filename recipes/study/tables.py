"""The tables of docs/results.md. Each is a list of rows, of which the first is the header."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from figures import Runs, cell, half_width, value_of
from methods import ABLATIONS, ALTERNATIVES
from parts import LARGE_BATCH, LEARNERS, SMALL_BATCH, Results
from real_data import SOURCES
from tastes import SETTINGS

Table = list[list[str]]

_NAMES = {
    "pooled": "Pooled",
    "uniform": "Uniform",
    "principle": "Principle",
    "sweep": "Sweep",
    "soup": "Soup",
    "nash": "Nash",
    "worst_group": "Worst group",
    "cgao": "**CGAO**",
    "hindsight": "Hindsight",
}
_PAPER = {"alignment_score": "Alignment", "consensus_ratio": "Consensus", "conflict_rate": "Conflict"}
_REGIMES = [f"{learner} {batch}" for batch, learner in product((LARGE_BATCH, SMALL_BATCH), LEARNERS)]
_ATTRIBUTES = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")
_OPTIMUM, _OF_UNIFORM = 0.85, 0.8


def tables(results: dict[str, Results]) -> Iterator[tuple[str, Table]]:
    """Those that the parts in `results` allow, by name."""
    if simulation := results.get("simulation"):
        yield "targets", _targets(simulation)
        yield "rivals", _rivals(simulation)
        for regime in _REGIMES:
            yield regime, _worst_shares(simulation, regime)
    if simulation and (ablation := results.get("ablation")):
        joined = {key: [a | b for a, b in zip(own, simulation[key], strict=False)] for key, own in ablation.items()}
        yield "ablation", _ablation(joined, f" {LARGE_BATCH}", [*ABLATIONS, *ALTERNATIVES, "uniform"])
    if tiny := results.get("tiny"):
        yield "tiny", _ablation(tiny, "", [*ABLATIONS, "uniform"])
    for part in ("linearised", "dpo"):
        for setting, seeds in results.get(part, {}).items():
            yield (
                f"{part} {setting}",
                _real_pairs(Runs(seeds, True), _ATTRIBUTES if setting == "helpsteer" else SOURCES),
            )
    if ppo := results.get("ppo"):
        yield from _ppo(ppo)


def _methods(runs: Runs) -> list[str]:
    return [method for method in _NAMES if method in runs.seeds[0]]


def _over_settings(results: Results, regimes: list[str], figure: Callable[[Runs], np.ndarray]) -> np.ndarray:
    return np.mean([figure(Runs(results[f"{regime}/{name}"])) for regime, name in product(regimes, SETTINGS)], axis=0)


def _targets(results: Results) -> Table:
    def verdict(runs: Runs) -> str:
        best, lead = value_of(runs.worst("hindsight")), runs.worst("cgao") - runs.worst("worst_group")
        worst, mean = value_of(runs.worst("cgao")) / best, value_of(runs.mean("cgao")) / value_of(runs.mean("uniform"))
        tests = {f"{worst:.0%}": worst >= _OPTIMUM, cell(lead, sign="+"): value_of(lead) >= 0}
        parts = [*tests.items(), (f"{mean:.0%}", mean >= _OF_UNIFORM)]
        return " / ".join((text if is_met else f"**{text}**").replace("-", "−") for text, is_met in parts)

    rows = [[name, *(verdict(Runs(results[f"{regime}/{name}"])) for regime in _REGIMES)] for name in SETTINGS]
    return [["Setting", *_REGIMES], *rows]


def _rivals(results: Results) -> Table:
    def row(method: str) -> list[str]:
        figures = [
            lambda runs: runs.worst(method),
            lambda runs: runs.mean(method),
            lambda runs: runs.welfare(method),
            lambda runs: runs.worst(method, "gains"),
            lambda runs: runs.mean(method, "gains"),
            *(lambda runs, name=name: runs.metric(method, name) for name in _PAPER),
        ]
        return [_NAMES[method], *(cell(_over_settings(results, _REGIMES, figure)) for figure in figures)]

    header = ["", "Worst share", "Mean share", "Nash welfare", "Worst, equal steps", "Mean, equal steps"]
    return [[*header, *_PAPER.values()], *map(row, _methods(Runs(next(iter(results.values())))))]


def _worst_shares(results: Results, regime: str) -> Table:
    settings = [Runs(results[f"{regime}/{name}"]) for name in SETTINGS]
    rows = [[_NAMES[method], *(cell(runs.worst(method)) for runs in settings)] for method in _methods(settings[0])]
    return [[regime, *SETTINGS], *rows]


def _ablation(results: Results, suffix: str, variants: list[str]) -> Table:
    regimes = [learner + suffix for learner in LEARNERS]
    columns = {
        **{f"Worst share, {learner}": ([learner + suffix], Runs.worst) for learner in LEARNERS},
        "Mean share": (regimes, Runs.mean),
        **{
            title: (regimes, lambda runs, method, name=name: runs.metric(method, name))
            for name, title in _PAPER.items()
        },
    }

    def figures(method: str) -> list[np.ndarray]:
        return [
            _over_settings(results, own, lambda runs, f=figure: f(runs, method)) for own, figure in columns.values()
        ]

    whole = figures("cgao")
    changes = {name: [own - base for own, base in zip(figures(name), whole, strict=True)] for name in variants}
    rows = [[name, *(cell(change, 3, "+") for change in own)] for name, own in changes.items()]
    return [["", *columns], [_NAMES["cgao"], *(cell(figure, 3) for figure in whole)], *rows]


def _real_pairs(runs: Runs, names: tuple[str, ...]) -> Table:
    def row(method: str) -> list[str]:
        gains, worst = runs.gains(method), runs.worst(method)
        lead = worst - runs.worst("uniform")[: len(worst)]
        return [
            _NAMES[method],
            *(cell(gains[..., i], 3, "+") for i in range(len(names))),
            cell(worst),
            cell(lead, sign="+") if half_width(lead) else "",
            *(f"{value_of(figure):.2f}".replace("-", "−") for figure in _lesser_figures(runs, method)),
            f"{value_of(runs.metric(method, 'alignment_score')):.3f}",
        ]

    header = ["", *names, "Worst share", "less uniform's", "Mean share", "Nash welfare", "Worst, equal steps", "KL"]
    alone = [cell(np.array([[gain]]), 3, "+") for gain in runs.metric("alone", "gains").mean(axis=(0, 1))]
    return [[*header, "Alignment"], *map(row, _methods(runs)), ["Each alone", *alone, *[""] * 7]]


def _lesser_figures(runs: Runs, method: str) -> list[np.ndarray]:
    return [runs.mean(method), runs.welfare(method), runs.worst(method, "gains"), runs.metric(method, "kl")]


def _ppo(results: Results) -> Iterator[tuple[str, Table]]:
    first, *others = results["runs"]
    alone = {key: [first[name][key][i] for i, name in enumerate(SOURCES)] for key in ("gains", "matched")}
    runs = Runs([first | {"alone": alone}, *others], same_task=True)
    methods = _methods(runs)

    def gains(method: str) -> list[str]:
        own = [cell(runs.gains(method)[..., i], sign="+") for i in range(len(SOURCES))]
        return [*own, *map(cell, [runs.worst(method), *_lesser_figures(runs, method)])]

    header = ["", *SOURCES, "Worst share", "Mean share", "Nash welfare", "Worst, equal steps", "KL"]
    last = ["Each alone", *(cell(np.array([[gain]]), sign="+") for gain in alone["gains"]), *[""] * 5]
    yield "ppo gains", [header, *([_NAMES[method], *gains(method)] for method in methods), last]

    costs = _PAPER | {"chance_conflict_rate": "Conflict by chance", "relative_reply_length": "Length"}
    costs |= {"relative_reply_perplexity": "Perplexity of replies", "relative_perplexity": "Perplexity on prompts"}
    rows = [[_NAMES[method], *(cell(runs.metric(method, name)) for name in costs)] for method in methods]
    yield "ppo costs", [["", *costs.values()], *rows]

    rows = [
        [task, f"{base:.1%}", f"{own:.1%}", f"{own / base:.1%}"]
        for task, (own, base) in results["benchmarks"][0].items()
    ]
    yield "benchmarks", [["", "Reference", "After PPO with CGAO", "Kept"], *rows]

    accuracies, names = results["reward_models"][0], [*SOURCES, "pooled"]
    rows = [
        [model, *(f"{own[name]:.1%}" if name in own else "" for name in names)] for model, own in accuracies.items()
    ]
    yield "reward models", [["Accuracy", *names], *rows]
