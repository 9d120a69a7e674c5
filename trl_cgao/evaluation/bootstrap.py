"""Intervals from resampling prompts, since the pairs or replies of one prompt are not independent."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

Estimate = dict[str, float]
Key = TypeVar("Key", bound=Hashable)

_RESAMPLES = 1000


def bootstrap(statistic: Callable[[np.ndarray], Mapping[Key, float]], prompts: int, seed: int) -> dict[Key, Estimate]:
    """Each figure of `statistic` that is defined, as its `value` and the `low` and `high` end of a 95% interval.

    Args:
        statistic: Takes how often each prompt was drawn, (prompts,).
    """
    rng = np.random.default_rng(seed)
    draws = (np.bincount(rng.integers(prompts, size=prompts), minlength=prompts) for _ in range(_RESAMPLES))
    # A resample can lack a stakeholder or a group, and then does not count for it.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        values = statistic(np.ones(prompts))
        lows, highs = np.nanquantile([list(statistic(counts).values()) for counts in draws], [0.025, 0.975], axis=0)
    return {
        key: {"value": float(value)} | ({"low": float(low), "high": float(high)} if prompts > 1 else {})
        for (key, value), low, high in zip(values.items(), lows, highs, strict=True)
        if not np.isnan(value)
    }


def ratio_estimate(totals: np.ndarray, sizes: np.ndarray | None, seed: int) -> Estimate:
    """Σ totals / Σ sizes, from one of each for every prompt. Without `sizes`, the mean."""
    counted = np.ones(len(totals)) if sizes is None else sizes
    return bootstrap(lambda counts: {"": counts @ totals / (counts @ counted)}, len(totals), seed)[""]


def perplexity(log_probs: np.ndarray, tokens: np.ndarray, seed: int) -> Estimate:
    return {key: float(np.exp(value)) for key, value in ratio_estimate(-log_probs, tokens, seed).items()}
