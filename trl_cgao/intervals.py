"""How wide a 95% interval must be."""

import math

from scipy.special import ndtri, stdtrit

# With fewer prompts, simple intervals contain the true value far less often than 95% of the time.
FEWEST_PROMPTS = 10


def standard_errors_for(prompts: int) -> float:
    """How many standard errors a 95% interval reaches to each side, by Student's t distribution."""
    return float(stdtrit(prompts - 1, 0.975))


def percentile_tail(prompts: int) -> float:
    """The probability to leave in each tail of a 95% bootstrap interval.

    It is less than 2.5%, because the bootstrap's intervals are too narrow on small samples (Hesterberg, 2015).
    """
    return math.erfc(standard_errors_for(prompts) * math.sqrt(prompts / (prompts - 1) / 2)) / 2


def bonferroni_factor(intervals: int) -> float:
    """How much wider some 95% intervals must be, for all of them together to hold with that probability."""
    return float(ndtri(0.025 / intervals) / ndtri(0.025))
