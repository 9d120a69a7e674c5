"""Intervals from resampling prompts, since the pairs or replies of one prompt are not independent."""

import warnings
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from ..intervals import FEWEST_PROMPTS, percentile_tail

Estimate = dict[str, float]

_RESAMPLES = 1000


def bootstrap[Key: Hashable](
    statistic: Callable[[np.ndarray], Mapping[Key, float]],
    prompts: int,
    seed: int,
    prompts_behind: Callable[[Key], int] | None = None,
) -> dict[Key, Estimate]:
    """Give each figure of `statistic` as its `value` and the `low` and `high` end of a 95% interval, unless it is NaN.

    Args:
        statistic: Computes the figures from an array that says how often each prompt was drawn.
        prompts: The number of prompts.
        seed: Seeds the resampling.
        prompts_behind: Gives the number of prompts that a figure rests on, by default all. Too few give no interval.
    """
    rng, estimates = np.random.default_rng(seed), {}
    draws = (np.bincount(rng.integers(prompts, size=prompts), minlength=prompts) for _ in range(_RESAMPLES))
    # A resample can lack a stakeholder or a group, and then does not count for it.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        values, resampled = statistic(np.ones(prompts)), np.array([list(statistic(one).values()) for one in draws])
    for (key, value), others in zip(values.items(), resampled.T, strict=True):
        if np.isnan(value):
            continue
        estimates[key] = {"value": float(value)}
        if (size := prompts_behind(key) if prompts_behind else prompts) >= FEWEST_PROMPTS:
            ends = np.nanquantile(others, [percentile_tail(size), 1 - percentile_tail(size)]).tolist()
            estimates[key] |= zip(("low", "high"), ends, strict=True)
    return estimates


def ratio_estimate(totals: np.ndarray, sizes: np.ndarray | None, seed: int) -> Estimate:
    """Estimate Σ totals / Σ sizes, where each has one entry for every prompt. Without `sizes`, this is the mean."""
    counted = np.ones(len(totals)) if sizes is None else sizes
    return bootstrap(lambda counts: {"": counts @ totals / (counts @ counted)}, len(totals), seed)[""]


def perplexity(log_probs: np.ndarray, tokens: np.ndarray, seed: int) -> Estimate:
    return {key: float(np.exp(value)) for key, value in ratio_estimate(-log_probs, tokens, seed).items()}
