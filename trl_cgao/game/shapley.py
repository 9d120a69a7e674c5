"""The Shapley value (Shapley, 1953)."""

import numpy as np
from scipy.special import comb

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
        return _sampled(game, samples, np.random.default_rng(seed))
    weight_by_size = 1 / (game.n * comb(game.n - 1, np.arange(game.n)))
    weights = weight_by_size[np.bitwise_count(np.arange(1 << (game.n - 1)))]
    return np.array([weights @ game.marginal_contributions(player) for player in range(game.n)])


def _sampled(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    if samples < 1:
        raise ValueError(f"`samples` must be at least 1, got {samples}.")
    total = np.zeros(game.n)
    for _ in range(samples):
        order = rng.permutation(game.n)
        for arrival in (order, game.n - 1 - order):
            growing_coalitions = arrival < np.arange(game.n + 1)[:, None]
            total += np.diff(game.values(growing_coalitions))[arrival]
    return total / (2 * samples)
