"""What each stakeholder got, and how fair that is, from outcomes on single prompts."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ..intervals import bonferroni_factor, changed_prompts, mean_and_error, standard_errors_for
from ..negotiation import negotiate
from ..negotiation.welfare import nash_welfare
from ..records import Record
from .bootstrap import Estimate, bootstrap


@dataclass(frozen=True)
class Outcomes:
    """Rows of outcomes, several of which may have the same prompt.

    Attributes:
        metrics: `gain`, `satisfaction` and perhaps more, each (rows, n) with NaN for no opinion.
        prompts: (rows,) each row's prompt, numbered from 0.
        groups: Each row's group, or None, for the parity gap.
    """

    metrics: dict[str, np.ndarray]
    prompts: np.ndarray
    groups: Sequence[Hashable | None]


def numbered(keys: Sequence[Hashable]) -> np.ndarray:
    """Number the distinct keys from 0, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def shapley_weights(agreement: np.ndarray, entitlements: dict[str, float]) -> dict[str, float]:
    """Each stakeholder's Shapley share, by which the Alignment Score weights its satisfaction."""
    shares = negotiate(agreement, np.zeros(len(agreement)), list(entitlements.values()), weighting="fixed").shares
    return dict(zip(entitlements, shares.tolist(), strict=True))


def summarise(
    outcomes: Outcomes,
    entitlements: dict[str, float],
    alignment_weights: dict[str, float],
    seed: int,
    more_figures: Callable[[np.ndarray], dict[str, float]] = lambda _: {},
) -> Record:
    """The figures of each stakeholder and of all together, with intervals.

    Args:
        more_figures: Computes further overall figures from how often each prompt was drawn.
    """
    names, entitlement_array = list(entitlements), np.array(list(entitlements.values()))
    shares = np.array([alignment_weights[name] for name in names])
    known = {metric: ~np.isnan(values) * 1.0 for metric, values in outcomes.metrics.items()}
    filled = {metric: np.nan_to_num(values) for metric, values in outcomes.metrics.items()}
    grouped = [row for row, group in enumerate(outcomes.groups) if group is not None]
    groups = numbered([outcomes.groups[row] for row in grouped])
    members = csr_array((np.ones(len(grouped)), (groups, grouped)), (len(set(groups)), len(outcomes.prompts)))

    def statistic(counts: np.ndarray) -> dict[tuple[str | None, str], float]:
        weights = counts[outcomes.prompts].astype(float)
        means = {metric: weights @ filled[metric] / (weights @ known[metric]) for metric in filled}
        overall = {
            "worst_gain": means["gain"][entitlement_array > 0].min(),
            "nash_welfare": nash_welfare(means["gain"], entitlement_array),
            "alignment_score": shares @ means["satisfaction"],
        }
        if members.shape[0] > 1:
            satisfied, asked = ((members * weights) @ part["satisfaction"] for part in (filled, known))
            means["parity_gap"] = _gap(satisfied / asked)
            label_weights = entitlement_array / (weights @ known["satisfaction"])
            overall["parity_gap"] = _gap(satisfied @ label_weights / (asked @ label_weights))
        figures = {(name, metric): values[i] for i, name in enumerate(names) for metric, values in means.items()}
        return figures | {(None, metric): value for metric, value in (overall | more_figures(counts)).items()}

    prompts, by_owner = int(outcomes.prompts.max()) + 1, defaultdict[str | None, dict](dict)
    sizes = {name: len(set(outcomes.prompts[known["gain"][:, i] > 0])) for i, name in enumerate(names)}
    entitled = [name for name in names if entitlements[name]]
    fewest = min(sizes[name] for name in entitled)
    estimates = bootstrap(statistic, prompts, seed, prompts_behind=lambda key: sizes.get(key[0] or "", fewest))
    for (owner, metric), estimate in estimates.items():
        by_owner[owner][metric] = estimate
    changed = {}
    for name, gains in zip(names, outcomes.metrics["gain"].T, strict=True):
        own = gains[~np.isnan(gains)], outcomes.prompts[~np.isnan(gains)]
        changed[name] = changed_prompts(*own)
        # Where few prompts changed, Student's interval holds and the bootstrap's does not.
        if "low" in (gain := by_owner[name]["gain"]):
            reach = standard_errors_for(changed[name]) * mean_and_error(*own)[1]
            gain |= {"low": gain["value"] - reach, "high": gain["value"] + reach}
    _widen_worst_gain(by_owner[None], [by_owner[name]["gain"] for name in entitled])
    settings = {"prompts": prompts, "entitlements": entitlements, "alignment_weights": alignment_weights}
    return settings | {"overall": by_owner.pop(None, {}), "stakeholders": dict(by_owner), "changed_prompts": changed}


def _widen_worst_gain(overall: Record, gains: list[Estimate]) -> None:
    """Raise the upper ends of the worst gain and of the Nash welfare.

    The lowest of many noisy gains is biased downwards, and so are its resamples. The upper end therefore comes from the
    intervals of the single gains, widened to hold all at once.
    """
    if "high" in overall["worst_gain"]:
        high = min(gain["value"] + bonferroni_factor(len(gains)) * (gain["high"] - gain["value"]) for gain in gains)
        for metric in ("worst_gain", "nash_welfare"):
            overall[metric]["high"] = max(overall[metric]["high"], high)


def _gap(rates: np.ndarray) -> np.ndarray:
    """The largest difference between two groups' rates, along the first axis. NaN with fewer than two."""
    return np.where((~np.isnan(rates)).sum(axis=0) > 1, np.nanmax(rates, axis=0) - np.nanmin(rates, axis=0), np.nan)
