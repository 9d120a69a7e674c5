"""Intervals from resampling prompts, since the pairs or replies of one prompt are not independent."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

from ..intervals import FEWEST_PROMPTS, tail_for

Estimate = dict[str, float]
Key = TypeVar("Key", bound=Hashable)

_RESAMPLES = 1000


def bootstrap(
    statistic: Callable[[np.ndarray], Mapping[Key, float]],
    prompts: int,
    seed: int,
    support: Callable[[Key], int] | None = None,
) -> dict[Key, Estimate]:
    """Each figure of `statistic` that is defined, as its `value` and the `low` and `high` end of a 95% interval.

    Args:
        statistic: Takes how often each prompt was drawn, (prompts,).
        support: The number of prompts on which a figure rests, if not all. Too few give no interval.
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
        if (size := support(key) if support else prompts) >= FEWEST_PROMPTS:
            ends = np.nanquantile(others, [tail_for(size), 1 - tail_for(size)]).tolist()
            estimates[key] |= zip(("low", "high"), ends, strict=True)
    return estimates


def ratio_estimate(totals: np.ndarray, sizes: np.ndarray | None, seed: int) -> Estimate:
    """Σ totals / Σ sizes, from one of each for every prompt. Without `sizes`, the mean."""
    counted = np.ones(len(totals)) if sizes is None else sizes
    return bootstrap(lambda counts: {"": counts @ totals / (counts @ counted)}, len(totals), seed)[""]


def perplexity(log_probs: np.ndarray, tokens: np.ndarray, seed: int) -> Estimate:
    return {key: float(np.exp(value)) for key, value in ratio_estimate(-log_probs, tokens, seed).items()}
