"""Curves from the logs in a run's record."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..records import Record

Logs = dict[int, dict[str, float]]
_HELD_OUT_KEY = re.compile(r"(?!cgao/|rewards/)(.+?)_cgao/(.+)", re.DOTALL)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def training_logs(run: Record) -> Logs:
    """For each logged step, its metrics, without the prefix `cgao/`."""
    entries = (entry for entry in run["history"] if "loss" in entry)
    return {entry["step"]: {key.removeprefix("cgao/"): value for key, value in entry.items()} for entry in entries}


def held_out_logs(run: Record, *, test: bool) -> Logs:
    """For each step, its held-out metrics: those of the test split if `test`, and else those of all other splits."""
    logs: Logs = defaultdict(dict)
    for entry in run["history"]:
        for key, value in entry.items():
            if (match := _HELD_OUT_KEY.fullmatch(key)) and (match[1] == "test") == test:
                logs[entry["step"]][match[2]] = value
    return dict(logs)


def kept_step(run: Record) -> int:
    """The step whose weights were saved."""
    return run.get("best_step") or run["step"]


def validation_logs(run: Record) -> Logs:
    """The validation metrics of each step.

    If early stopping restored the best weights, an evaluation after training is not of the last step, and is left out.
    """
    return held_out_logs(logs_during_and_after_training(run)[0] if run.get("best_step") else run, test=False)


def logs_during_and_after_training(run: Record) -> tuple[Record, Record]:
    """The record twice: with the logs up to the end of its last training, and with those since."""
    history = run["history"]
    end = max((index for index, entry in enumerate(history) if "train_runtime" in entry), default=len(history))
    return run | {"history": history[:end]}, run | {"history": history[end:]}


def progress_metric(run: Record) -> str:
    """The metric that shows progress. In PPO and GRPO that is the gain, since their loss does not show it."""
    return "gain" if run["method"] in ("GRPO", "PPO") else "loss"


def training_curve(run: Record) -> Curve:
    logs = training_logs(run)
    return curve(logs, "loss") if progress_metric(run) == "loss" else mean_curve(logs, "gain", run)


def curve(logs: Logs, key: str) -> Curve:
    """The logged values of one metric. A value that was not finite is NaN."""
    steps = [step for step, metrics in logs.items() if key in metrics]
    return Curve(np.array(steps), np.array([logs[step][key] for step in steps], dtype=float))


def mean_curve(logs: Logs, metric: str, run: Record) -> Curve:
    """The mean of the stakeholders' `metric`, weighted by entitlement. A goal needs none, so then by mean weight."""
    means, weights = {}, run["mean_weights" if run.get("goals") else "entitlements"]
    for step, metrics in logs.items():
        if own := {key: w for name, w in weights.items() if w and (key := f"{metric}/{name}") in metrics}:
            values = np.array([metrics[key] for key in own], dtype=float)
            means[step] = {metric: np.average(values, weights=list(own.values()))}
    return curve(means, metric)
