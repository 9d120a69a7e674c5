"""What each stakeholder got, and how fair that is, from outcomes on single prompts."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..intervals import widening_for
from ..negotiation import nash_welfare, negotiate
from ..records import Record
from .bootstrap import Estimate, bootstrap


@dataclass(frozen=True)
class Outcomes:
    """Rows of outcomes, several of which may share a prompt.

    Attributes:
        metrics: `gain`, `satisfaction` and perhaps more, each (rows, n) with NaN for no opinion.
        prompts: (rows,) each row's prompt, numbered from 0.
        groups: Each row's group, or None, for the parity gap.
    """

    metrics: dict[str, np.ndarray]
    prompts: np.ndarray
    groups: Sequence[Hashable | None]


def numbered(keys: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def shapley_weights(agreement: np.ndarray, entitlements: dict[str, float]) -> dict[str, float]:
    shares = negotiate(agreement, np.zeros(len(agreement)), list(entitlements.values()), weighting="fixed").shares
    return dict(zip(entitlements, shares.tolist(), strict=True))


def summarise(
    outcomes: Outcomes,
    entitlements: dict[str, float],
    alignment_weights: dict[str, float],
    seed: int,
    more: Callable[[np.ndarray], dict[str, float]] = lambda _: {},
) -> Record:
    """The figures of each stakeholder and of all together, with intervals.

    Args:
        more: Further overall figures, from how often each prompt was drawn.
    """
    names, claims = list(entitlements), np.array(list(entitlements.values()))
    shares = np.array([alignment_weights[name] for name in names])
    known = {metric: ~np.isnan(values) * 1.0 for metric, values in outcomes.metrics.items()}
    filled = {metric: np.nan_to_num(values) for metric, values in outcomes.metrics.items()}
    grouped = [row for row, group in enumerate(outcomes.groups) if group is not None]
    groups = numbered([outcomes.groups[row] for row in grouped])
    members = csr_array((np.ones(len(grouped)), (groups, grouped)), (len(set(groups)), len(outcomes.prompts)))

    def statistic(counts: np.ndarray) -> dict[tuple[str | None, str], float]:
        weights = counts[outcomes.prompts].astype(float)
        own = {metric: weights @ filled[metric] / (weights @ known[metric]) for metric in filled}
        overall = {
            "worst_gain": own["gain"][claims > 0].min(),
            "nash_welfare": nash_welfare(own["gain"], claims),
            "alignment_score": shares @ own["satisfaction"],
        }
        if members.shape[0] > 1:
            satisfied, asked = ((members * weights) @ part["satisfaction"] for part in (filled, known))
            own["parity_gap"] = _gap(satisfied / asked)
            label_weights = claims / (weights @ known["satisfaction"])
            overall["parity_gap"] = _gap(satisfied @ label_weights / (asked @ label_weights))
        figures = {(name, metric): values[i] for i, name in enumerate(names) for metric, values in own.items()}
        return figures | {(None, metric): value for metric, value in (overall | more(counts)).items()}

    prompts, by_owner = int(outcomes.prompts.max()) + 1, defaultdict[str | None, dict](dict)
    sizes = {name: len(set(outcomes.prompts[known["gain"][:, i] > 0])) for i, name in enumerate(names)}
    entitled = [name for name in names if entitlements[name]]
    fewest = min(sizes[name] for name in entitled)
    estimates = bootstrap(statistic, prompts, seed, support=lambda key: sizes.get(key[0] or "", fewest))
    for (owner, metric), estimate in estimates.items():
        by_owner[owner][metric] = estimate
    _allow_for_choosing_the_worst(by_owner[None], [by_owner[name]["gain"] for name in entitled])
    settings = {"prompts": prompts, "entitlements": entitlements, "alignment_weights": alignment_weights}
    return settings | {"overall": by_owner.pop(None, {}), "stakeholders": dict(by_owner)}


def _allow_for_choosing_the_worst(overall: Record, gains: list[Estimate]) -> None:
    """The lowest of many noisy gains is too low, in resamples too, so its upper end comes from the gains' own."""
    if "high" in overall["worst_gain"]:
        high = min(gain["value"] + widening_for(len(gains)) * (gain["high"] - gain["value"]) for gain in gains)
        for metric in ("worst_gain", "nash_welfare"):
            overall[metric]["high"] = max(overall[metric]["high"], high)


def _gap(rates: np.ndarray) -> np.ndarray:
    """The largest difference between two groups' rates, along the first axis. NaN with fewer than two."""
    return np.where((~np.isnan(rates)).sum(axis=0) > 1, np.nanmax(rates, axis=0) - np.nanmin(rates, axis=0), np.nan)
