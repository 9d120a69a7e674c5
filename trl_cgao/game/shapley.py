"""The Shapley value (Shapley, 1953)."""

import numpy as np
from scipy.special import comb

from .estimate import Estimate, estimate, sample_mean
from .game import Game


def shapley(game: Game, *, samples: int | None = None, seed: int = 0) -> np.ndarray:
    """Each player's marginal contribution, averaged over the orders in which the players can join.

    φ_i = Σ_S |S|! (n − |S| − 1)! / n! · (v(S ∪ {i}) − v(S))

    Args:
        game: The game (N, v).
        samples: Estimate φ from this many random orders and their reverses. Exact by default.
        seed: Picks those orders.
    """
    if samples is not None:
        return sample_mean(game, _draw, samples, seed)
    weight_by_size = 1 / (game.n * comb(game.n - 1, np.arange(game.n)))
    weights = weight_by_size[np.bitwise_count(np.arange(1 << (game.n - 1)))]
    return np.array([weights @ game.marginal_contributions(player) for player in range(game.n)])


def estimate_shapley(game: Game, *, error: float, spread: float, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """The Shapley values of a game of any size, from as many samples as `error` needs.

    Args:
        game: The game (N, v).
        error: The most by which any value may be off.
        spread: A bound on the difference between two marginal contributions of one player. If a player never lowers a
            coalition's value, v(N) is one.
        confidence: The probability that `error` holds.
        seed: Picks the samples.
    """
    return estimate(game, _draw, error, confidence, spread, seed)


def _draw(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    order = rng.permuted(np.tile(np.arange(game.n), (samples, 1)), axis=1)
    arrivals = np.stack([order, game.n - 1 - order])
    growing_coalitions = arrivals[:, :, None] < np.arange(game.n + 1)[:, None]
    values = game.values(growing_coalitions.reshape(-1, game.n)).reshape(2, samples, -1)
    return np.take_along_axis(np.diff(values), arrivals, axis=2).mean(axis=0)
