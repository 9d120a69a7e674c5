"""Telling a stakeholder whose labels carry a signal from one whose labels are random.

A clue is a number for each sample whose sign would be a coin toss if the labels were random. Its sum over the run,
divided by its standard deviation, is then a z-score.
"""

import numpy as np
from scipy.special import ndtri

_FALSE_ALARM_RATE = 0.005


def sum_clues(clues: np.ndarray) -> np.ndarray:
    """(n, 2, k) the sum and the variance of each kind of clue, from (samples, n, k) with NaN for no opinion."""
    return np.stack([np.nansum(clues, axis=0), np.nansum(clues**2, axis=0)], axis=1)


def looks_random(clues: np.ndarray, samples: np.ndarray, telling: float) -> np.ndarray:
    """(n,) who shows no signal, although another shows one that it had enough `samples` (n,) to match.

    Args:
        clues: `sum_clues` over the run.
        telling: The z-score of another, on as many samples, from which a lack of evidence counts.
    """
    scores = (np.abs(clues[:, 0]) / np.sqrt(np.where(clues[:, 1] > 0, clues[:, 1], np.inf))).max(axis=1)
    shown = scores > -ndtri(_FALSE_ALARM_RATE / (2 * clues.shape[2]))
    attainable = scores * np.sqrt(np.minimum(samples[:, None] / np.maximum(samples, 1), 1))
    np.fill_diagonal(attainable, 0)
    return ~shown & (attainable.max(axis=1) > np.maximum(telling, scores + 1))
