"""The tables of docs/results.md. Each is a list of rows, of which the first is the header."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

import numpy as np
from figures import Runs, cell, value_of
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
_WORST, _MEAN = "Worst normalised gain", "Mean normalised gain"
_OPTIMUM, _OF_UNIFORM = 0.85, 0.8


def tables(results: dict[str, Results]) -> Iterator[tuple[str, Table]]:
    """Each table that can be made from the parts of the study in `results`, with its name."""
    if simulation := results.get("simulation"):
        yield "targets", _targets(simulation)
        yield "rivals", _rivals(simulation)
        for regime in _REGIMES:
            yield regime, _worst_shares(simulation, regime)
    if simulation and (ablation := results.get("ablation")):
        joined = {key: [a | b for a, b in zip(own, simulation[key], strict=False)] for key, own in ablation.items()}
        yield "ablation", _ablation(joined, f" {LARGE_BATCH}", [*ABLATIONS, *ALTERNATIVES, "uniform"])
    if tiny := results.get("tiny"):
        for learner in LEARNERS:
            yield f"tiny {learner}", _worst_shares(tiny, learner)
        yield "tiny", _ablation({k: own for k, own in tiny.items() if "twenty" not in k}, "", [*ABLATIONS, "uniform"])
    for part in ("linearised", "dpo"):
        for setting, seeds in results.get(part, {}).items():
            names = _ATTRIBUTES if setting == "helpsteer" else SOURCES
            yield f"{part} {setting}", _real(Runs(seeds, same_task=True), names, 3)
    if ppo := results.get("ppo"):
        yield from _ppo(ppo)


def _methods(runs: Runs) -> list[str]:
    return [method for method in _NAMES if method in runs.seeds[0]]


def _over_settings(results: Results, regimes: list[str], figure: Callable[[Runs], np.ndarray]) -> np.ndarray:
    chosen = (seeds for key, seeds in results.items() if key.partition("/")[0] in regimes)
    return np.mean([figure(Runs(seeds)) for seeds in chosen], axis=0)


def _targets(results: Results) -> Table:
    def verdict(runs: Runs) -> str:
        best, lead = value_of(runs.worst("hindsight")), runs.worst("cgao") - runs.worst("worst_group")
        worst, mean = value_of(runs.worst("cgao")) / best, value_of(runs.mean("cgao")) / value_of(runs.mean("uniform"))
        tests = {
            f"{worst:.0%}" if best > 0 else "none": worst >= _OPTIMUM or best <= 0,
            cell(lead, sign="+"): value_of(lead) >= 0,
        }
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

    header = ["", _WORST, _MEAN, "Nash welfare", "Worst, equal steps", "Mean, equal steps"]
    return [[*header, *_PAPER.values()], *map(row, _methods(Runs(next(iter(results.values())))))]


def _worst_shares(results: Results, regime: str) -> Table:
    settings = [Runs(results[f"{regime}/{name}"]) for name in SETTINGS]
    rows = [[_NAMES[method], *(cell(runs.worst(method)) for runs in settings)] for method in _methods(settings[0])]
    return [[regime, *SETTINGS], *rows]


def _ablation(results: Results, suffix: str, variants: list[str]) -> Table:
    regimes = [learner + suffix for learner in LEARNERS]
    columns = {
        **{f"{_WORST}, {learner}": ([learner + suffix], Runs.worst) for learner in LEARNERS},
        _MEAN: (regimes, Runs.mean),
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


def _real(runs: Runs, names: Iterable[str], digits: int) -> Table:
    def gains(method: str) -> list[str]:
        seeds = len(own := runs.gains(method))
        title = _NAMES.get(method, "Each alone") + (", 1 seed" if seeds == 1 else "")
        return [title, *(cell(figure, digits, "+") for figure in np.moveaxis(own, 2, 0))]

    def shares(method: str) -> list[str]:
        worst = runs.worst(method)
        lead = "" if method == "cgao" else cell(runs.worst("cgao")[: len(worst)] - worst, sign="+")
        others = [runs.mean(method), runs.welfare(method), runs.worst(method, "gains")]
        others += [runs.metric(method, name) for name in ("kl", "alignment_score")]
        return [cell(worst), lead, *(cell(np.array([[value_of(figure)]])) for figure in others)]

    header = [_WORST, "CGAO's lead", _MEAN, "Nash welfare", "Worst, equal steps", "KL", "Alignment"]
    rows = [gains(method) + shares(method) for method in _methods(runs)]
    return [["", *names, *header], *rows, gains("alone") + [""] * len(header)]


def _ppo(results: Results) -> Iterator[tuple[str, Table]]:
    runs = Runs(results["runs"], same_task=True)
    yield "ppo gains", _real(runs, SOURCES, 2)

    costs = {"kl": "KL", "conflict_rate": "Conflict", "chance_conflict_rate": "Conflict by chance"}
    costs |= {"consensus_ratio": "Consensus", "relative_reply_length": "Length"}
    costs |= {"relative_reply_perplexity": "Perplexity of replies", "relative_perplexity": "Perplexity on prompts"}
    rows = [[_NAMES[method], *(cell(runs.metric(method, name)) for name in costs)] for method in _methods(runs)]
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
