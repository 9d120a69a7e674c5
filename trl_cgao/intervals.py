"""How wide a 95% interval must be."""

import math

from scipy.special import ndtri, stdtrit

# On fewer prompts, no simple interval keeps its promise.
FEWEST_PROMPTS = 10


def standard_errors_for(prompts: int) -> float:
    return float(stdtrit(prompts - 1, 0.975))


def tail_for(prompts: int) -> float:
    """The tail of a percentile interval, expanded for the bootstrap's narrowness (Hesterberg, 2015)."""
    return math.erfc(standard_errors_for(prompts) * math.sqrt(prompts / (prompts - 1) / 2)) / 2


def widening_for(intervals: int) -> float:
    """The factor by which intervals must widen to hold all at once (Bonferroni)."""
    return float(ndtri(0.025 / intervals) / ndtri(0.025))
