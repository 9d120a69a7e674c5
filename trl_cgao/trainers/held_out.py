"""What an evaluation logs about the stakeholders."""

import math
from statistics import fmean
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from ..data.seen_prompts import SeenPrompts
from ..data.splits import prompt_hash, prompt_hashes
from ..intervals import changed_prompts, mean_and_error
from ..negotiation.negotiator import Negotiator
from ..negotiation.welfare import nash_welfare
from ..stakeholder import Stakeholder

Metrics = dict[str, float]


def summarize(results: list[Metrics], stakeholders: list[Stakeholder], negotiator: Negotiator | None) -> Metrics:
    """Each stakeholder's `results` under its name, and the figures that stand for all who are entitled."""
    pairs = list(zip(stakeholders, results, strict=True))
    summary = {f"cgao/{metric}/{s.name}": value for s, own in pairs for metric, value in own.items()}
    counted = [
        index
        for index, (stakeholder, own) in enumerate(pairs)
        if stakeholder.entitlement and own.keys() & {"gain", "loss"}
    ]
    if not counted:
        return summary
    entitlements = np.array([stakeholders[index].entitlement for index in counted])
    values = {metric: [results[index].get(metric, math.nan) for index in counted] for metric in results[counted[0]]}
    if negotiator is None:
        # A reward model's benefit is how much lower its loss is than a coin toss's.
        benefits = math.log(2) - np.array(values["loss"])
    else:
        summary["cgao/worst_gain"] = min(values["gain"])
        # Random labels gain 0 give or take noise, which would then decide the whole welfare.
        benefits = np.where(negotiator.null_players[counted], negotiator.options.gain_floor, values["gain"])
    summary["cgao/welfare"] = nash_welfare(benefits, entitlements)
    if "loss" in values:
        # By entitlement and not by the moving weights, so that evaluations can be compared.
        summary["loss"] = fmean(values["loss"], entitlements)
    return summary


def gain_metrics(gains: np.ndarray, prompts: np.ndarray) -> Metrics:
    """The mean of one stakeholder's held-out gains, and its standard error, clustered by their `prompts`."""
    gain, error = mean_and_error(gains, prompts)
    metrics = {"gain": gain, "prompts": len(set(prompts)), "changed_prompts": changed_prompts(gains, prompts)}
    return metrics | ({"gain_error": error} if metrics["prompts"] > 1 else {})


def seen_metrics(data: Any, seen: SeenPrompts) -> Metrics:
    """How many of an evaluation's prompts are not held out, because they were trained on or may have steered a run."""
    is_stream = isinstance(data, IterableDataset)
    prompts = {prompt_hash(row) for row in data if "prompt" in row} if is_stream else prompts_in(data)
    counts = {"trained_prompts": prompts & seen.trained, "steering_prompts": (prompts - seen.trained) & seen.validated}
    return {f"cgao/{name}": len(own) for name, own in counts.items()}


def prompts_in(data: Any) -> set[int]:
    """The hashes of the prompts in a data set, or in a mapping of them. A stream's are noted as they come."""
    if isinstance(data, dict):
        return set().union(*map(prompts_in, data.values()))
    return set(prompt_hashes(data)) if isinstance(data, Dataset) and "prompt" in data.column_names else set()
