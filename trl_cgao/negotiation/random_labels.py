"""Telling a stakeholder whose labels carry a signal from one whose labels are random.

The trainers compute some statistics on each sample, whose signs would be coin tosses if the labels were random. The sum
of one over the run, divided by its standard deviation, is then a z-score.
"""

import numpy as np
from scipy.special import ndtri

# How often random labels may pass for a signal.
_FALSE_ALARM_RATE = 0.005


def sum_statistics(statistics: np.ndarray) -> np.ndarray:
    """(n, 2, k) the sum and the sum of squares of k statistics, from (samples, n, k) with NaN for no opinion."""
    return np.stack([np.nansum(statistics, axis=0), np.nansum(statistics**2, axis=0)], axis=1)


def shows_signal(z_scores: np.ndarray, tests: int) -> np.ndarray:
    """Which of these absolute z-scores are too large for chance, if so many `tests` are made."""
    return z_scores > -ndtri(_FALSE_ALARM_RATE / (2 * tests))


def looks_random(
    sums: np.ndarray, samples: np.ndarray, clear_z_score: float, witnesses: np.ndarray | bool = True
) -> np.ndarray:
    """(n,) who shows no signal, although another stakeholder would show a clear one on as few samples.

    Without that comparison, everyone would look random early in a run.

    Args:
        sums: `sum_statistics` over the run.
        samples: (n,) how many samples each stakeholder has had.
        clear_z_score: What counts as the other stakeholder's clear signal.
        witnesses: (n, k) the statistics in which it may show. By default all.
    """
    by_statistic = np.abs(sums[:, 0]) / np.sqrt(np.where(sums[:, 1] > 0, sums[:, 1], np.inf))
    z_scores, clearest = by_statistic.max(axis=1), (by_statistic * witnesses).max(axis=1)
    on_as_few_samples = clearest * np.sqrt(np.minimum(samples[:, None] / np.maximum(samples, 1), 1))
    np.fill_diagonal(on_as_few_samples, 0)
    another_is_clear = on_as_few_samples.max(axis=1) > np.maximum(clear_z_score, z_scores + 1)
    return ~shows_signal(z_scores, sums.shape[2]) & another_is_clear
