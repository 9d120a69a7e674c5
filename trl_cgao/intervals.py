"""How wide a 95% interval must be."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

# With fewer prompts, simple intervals contain the true value far less often than 95% of the time.
FEWEST_PROMPTS = 10


def mean_and_error(values: np.ndarray, prompts: np.ndarray) -> tuple[float, float]:
    """The mean of `values`, and its standard error if those with equal `prompts` are not independent."""
    residuals = np.bincount(np.unique(prompts, return_inverse=True)[1], values - values.mean())
    correction = math.sqrt(len(residuals) / max(1, len(residuals) - 1))
    return float(values.mean()), float(np.linalg.norm(residuals) * correction / len(values))


def changed_prompts(gains: np.ndarray, prompts: np.ndarray) -> int:
    """On how many prompts the gain is not 0. Only those say how far an interval must reach.

    A right-or-wrong reward that fell on 4 of 32 prompts, and rose on none, is no more than 4 coin tosses.
    """
    return int(np.count_nonzero(np.bincount(np.unique(prompts, return_inverse=True)[1], gains)))


def standard_errors_for(prompts: float) -> float:
    """How many standard errors a 95% interval reaches to each side, by Student's t distribution."""
    return float(stdtrit(max(1, prompts - 1), 0.975))


def percentile_tail(prompts: int) -> float:
    """The probability to leave in each tail of a 95% bootstrap interval.

    It is less than 2.5%, because the bootstrap's intervals are too narrow on small samples (Hesterberg, 2015).
    """
    return math.erfc(standard_errors_for(prompts) * math.sqrt(prompts / (prompts - 1) / 2)) / 2


def bonferroni_factor(intervals: int) -> float:
    """How much wider some 95% intervals must be, for all of them together to hold with that probability."""
    return float(ndtri(0.025 / intervals) / ndtri(0.025))
