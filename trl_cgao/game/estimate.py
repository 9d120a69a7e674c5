"""Estimating Shapley and Banzhaf values to a stated error, for games with too many coalitions to list."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..checks import check_confidence
from .game import Game

# Samples of every player's marginal contribution: (game, count, generator) -> (count, n), independent and unbiased.
Draw = Callable[[Game, int, np.random.Generator], np.ndarray]

_MEMBERSHIPS_PER_CALL = 1 << 17
_CHECKS = 8


class Estimate(NamedTuple):
    """What `estimate_shapley` and `estimate_banzhaf` return.

    Args:
        values: The estimated value of each player.
        error: The most by which any of the values is wrong.
        confidence: The probability that `error` holds for all values at once.
        samples: How many samples were drawn.

    Example:

    ```python
    from trl_cgao.game import Game, estimate_shapley

    estimate = estimate_shapley(Game.from_function(30, len), error=0.1, spread=0)
    print(estimate.values[0], estimate.samples)  # 1.0 2
    ```
    """

    values: np.ndarray
    error: float
    confidence: float
    samples: int


def sample_mean(game: Game, draw: Draw, samples: int, seed: int) -> np.ndarray:
    if samples < 1:
        raise ValueError(f"`samples` must be at least 1, got {samples}.")
    return _moments(game, draw, samples, np.random.default_rng(seed))[0] / samples


def estimate(game: Game, draw: Draw, error: float, confidence: float, spread: float, seed: int) -> Estimate:
    """Draw as many samples as Hoeffding's inequality asks for, or fewer: spread²·ln(4n / risk) / (2·error²).

    At 1/256, 1/128, … 1/2 of that number, it stops if the empirical Bernstein bound (Maurer and Pontil, 2009) is
    within `error`. Those checks use half of the allowed risk, 1 − confidence, and the full count uses the rest.
    """
    check_confidence(confidence)
    if not (error > 0 and 0 <= spread < math.inf):
        raise ValueError(f"`error` must be above 0 and `spread` finite and at least 0, got {error} and {spread}.")
    risk, rng = (1 - confidence) / (2 * game.n), np.random.default_rng(seed)
    enough = math.ceil((spread / error) ** 2 * math.log(2 / risk) / 2)
    log_term = math.log(4 * _CHECKS / risk)
    sums, drawn = np.zeros((2, game.n)), 0
    for samples in sorted({max(2, enough >> halvings) for halvings in range(_CHECKS + 1)}):
        sums, drawn = sums + _moments(game, draw, samples - drawn, rng), samples
        variance = max(0, (sums[1] - sums[0] ** 2 / drawn).max()) / (drawn - 1)
        if math.sqrt(2 * variance * log_term / drawn) + 7 * spread * log_term / (3 * (drawn - 1)) <= error:
            break
    return Estimate(sums[0] / drawn, error, confidence, drawn)


def _moments(game: Game, draw: Draw, samples: int, rng: np.random.Generator) -> np.ndarray:
    """Each player's sum of samples and sum of squared samples, of shape (2, n)."""
    sums, at_once = np.zeros((2, game.n)), max(1, _MEMBERSHIPS_PER_CALL // (2 * game.n**2))
    for start in range(0, samples, at_once):
        drawn = draw(game, min(at_once, samples - start), rng)
        sums += [drawn.sum(axis=0), (drawn**2).sum(axis=0)]
    return sums
