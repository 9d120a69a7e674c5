"""What is known of one model: its run's record, its evaluation, or both."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..intervals import FEWEST_PROMPTS, standard_errors_for
from ..records import EVALUATION_FILE, RUN_FILE, Record, read_record
from .history import held_out_logs, kept_step, logs_during_and_after_training, training_logs

SECTIONS = {"replies": "Gain on held-out replies", "pairs": "Gain on held-out pairs"}


class Interval(NamedTuple):
    """A value, its 95% interval if it has one, and the number of prompts that Student's t was taken for."""

    value: float
    low: float | None = None
    high: float | None = None
    changed_prompts: float = math.inf


class RawReward(NamedTuple):
    """A stakeholder's mean reward in its own units, under the reference and under the trained model."""

    before: float | None
    after: Interval


class Source(NamedTuple):
    """A run's own table of gains, and what keeps it from being held out, if anything does."""

    title: str = ""
    gains: dict[str, Interval] | None = None
    caveat: str = ""
    trained_prompts: int = 0
    is_running: bool = False
    rewards: dict[str, RawReward] | None = None


@dataclass(frozen=True)
class Result:
    """One model on a report: its `name`, the record of its training `run`, and its part of an `evaluation`."""

    name: str
    run: Record | None = None
    evaluation: Record | None = None

    @cached_property
    def sections(self) -> dict[str, Record]:
        """The parts of the evaluation that have figures for stakeholders: `replies`, `pairs` or both."""
        evaluation = self.evaluation or {}
        return {key: evaluation[key] for key in SECTIONS if evaluation.get(key)}

    @cached_property
    def gains(self) -> dict[str, dict[str, Interval]]:
        """Each stakeholder's gain, under a title that says how it was measured. The most direct comes first."""
        tables = {SECTIONS[key]: _gains_in_section(section) for key, section in self.sections.items()}
        return tables or ({} if self.source.gains is None else {self.source.title: self.source.gains})

    @cached_property
    def source(self) -> Source:
        """Where `gains` come from if there is no evaluation, whose prompts are all held out."""
        return _best_source(self.run) if self.run and not self.sections else Source()

    @property
    def entitlements(self) -> dict[str, float]:
        """The entitlements of everyone who belongs in the first table of `gains`, whether measured or not."""
        if section := next(iter(self.sections.values()), None):
            return section["entitlements"] | dict.fromkeys(section.get("unmeasured", []), 1.0)
        return self.run["entitlements"] if self.run else {}

    @property
    def basis(self) -> Any:
        """A value that is equal for two results if, as far as their records show, their gains can be compared."""
        if self.sections or not self.run:
            return (self.evaluation or {}).get("basis")
        tested = held_out_logs(self.run, test=True).get(self.run["step"], {})
        sizes = sorted(item for item in tested.items() if item[0].startswith(("pairs/", "prompts/")))
        return self.run["model"], self.run.get("beta"), tuple(sizes)

    @property
    def samples(self) -> list[Record]:
        return (self.evaluation or self.run or {}).get("samples", [])


def load_results(paths: Iterable[str | os.PathLike]) -> list[Result]:
    """The models in some folders of runs or evaluations, or in their JSON files."""
    results = [result for path in paths for result in _results_in(Path(path))]
    counts, seen = Counter(result.name for result in results), Counter[str]()
    for index, result in enumerate(results):
        seen[result.name] += 1
        if counts[result.name] > 1:
            results[index] = replace(result, name=f"{result.name} ({seen[result.name]})")
    return results


def _results_in(path: Path) -> Iterator[Result]:
    files = [path / name for name in (EVALUATION_FILE, RUN_FILE)] if path.is_dir() else [path]
    if not (file := next((file for file in files if file.is_file()), None)):
        raise FileNotFoundError(
            f"There is no {RUN_FILE} or {EVALUATION_FILE} at {path}. For another model, run `trl-cgao evaluate` first."
        )
    record = read_record(file)
    if "models" in record:
        yield from (Result(model["name"], model["run"], model) for model in record["models"])
    elif "history" in record:
        yield Result(str(file.parent if file.name == RUN_FILE else file), record)
    else:
        raise ValueError(f"{file} is not the record of a run or of an evaluation.")


def _gains_in_section(section: Record) -> dict[str, Interval]:
    changed = section.get("changed_prompts", {})
    stakeholders = section["stakeholders"].items()
    return {name: Interval(**own["gain"], changed_prompts=changed.get(name, math.inf)) for name, own in stakeholders}


def _best_source(run: Record) -> Source:
    """The figures of the saved weights that are closest to being held out."""
    step = kept_step(run)
    during, after = logs_during_and_after_training(run)
    # A final correction comes after the evaluations in training.
    measured = [
        ("the test split", held_out_logs(after, test=True).get(run["step"])),
        ("the evaluation set", held_out_logs(after, test=False).get(run["step"])),
        ("the validation data", run.get("validation") and run["validation"] | {"steering_prompts": 1}),
        ("the test split", held_out_logs(during, test=True).get(step)),
        ("the evaluation set", held_out_logs(during, test=False).get(step)),
    ]
    if sources := [_measured_source(run, where, metrics) for where, metrics in measured if metrics]:
        return min(sources, key=lambda source: source.trained_prompts > 0)
    if "gains" not in run:
        return Source()
    if step != run["step"]:
        logged = training_logs(run).get(step, {})
        gains = {name: Interval(logged.get(f"gain/{name}", gain)) for name, gain in run["gains"].items()}
    else:
        errors = run.get("running_errors", {})
        gains = {name: _interval_around(gain, *errors.get(name, (0, 0))) for name, gain in run["gains"].items()}
    caveat = "That is by the running gains in training, not by held-out data."
    title = "Running gain in training" + ", which may include what was memorised" * ("running_errors" not in run)
    rewards = {
        name: RawReward(own.get("before"), _interval_around(own["after"], own["error"], run["step"]))
        for name, own in run.get("rewards", {}).items()
        if "after" in own and step == run["step"]
    }
    return Source(title, gains, caveat, is_running=True, rewards=rewards)


def _measured_source(run: Record, where: str, metrics: dict[str, float]) -> Source:
    names = run["entitlements"]
    if run["method"] == "Reward":
        title = f"Accuracy above chance on {where}"
        gains = {name: _above_chance(metrics, name) for name in names if f"accuracy/{name}" in metrics}
    else:
        title = f"Gain on the {'pairs' if run['method'] == 'DPO' else 'prompts'} of {where}"
        gains = {name: _gain(metrics, name) for name in names if metrics.get(f"gain/{name}") is not None}
    caveat = "That is on validation data, which may have steered the run, so confirm it on a test split."
    caveat *= bool(metrics.get("steering_prompts"))
    rewards = {name: _raw_reward(metrics, name) for name in names if metrics.get(f"reward/{name}") is not None}
    return Source(title, gains, caveat, int(metrics.get("trained_prompts", 0)), rewards=rewards)


def _raw_reward(metrics: dict[str, float], name: str) -> RawReward:
    mean, error, prompts = (metrics.get(f"{key}/{name}", 0) for key in ("reward", "reward_error", "prompts"))
    return RawReward(metrics.get(f"reference_reward/{name}"), _interval_around(mean, error, prompts))


def _above_chance(metrics: dict[str, float], name: str) -> Interval:
    # The standard error is that of a fair coin, which is the largest that an accuracy can have.
    decided = metrics[f"pairs/{name}"] - metrics.get(f"ties/{name}", 0)
    return _interval_around(metrics[f"accuracy/{name}"] - 0.5, 0.5 / math.sqrt(decided), decided)


def _gain(metrics: dict[str, float], name: str) -> Interval:
    size = metrics.get(f"prompts/{name}") or metrics[f"pairs/{name}"]
    error, changed = metrics.get(f"gain_error/{name}", 0), metrics.get(f"changed_prompts/{name}", size)
    return _interval_around(metrics[f"gain/{name}"], error, size, changed)


def _interval_around(value: float, error: float, prompts: float, changed: float | None = None) -> Interval:
    if prompts < FEWEST_PROMPTS:
        return Interval(value)
    changed = prompts if changed is None else changed
    reach = standard_errors_for(changed) * error
    return Interval(value, value - reach, value + reach, changed)
