"""The Banzhaf value (Banzhaf, 1965)."""

import numpy as np

from .estimate import Estimate, estimate, sample_mean
from .game import Game


def banzhaf(game: Game, *, normalize: bool = False, samples: int | None = None, seed: int = 0) -> np.ndarray:
    """Each player's marginal contribution, averaged over all coalitions of the others.

    β_i = 2¹⁻ⁿ Σ_S (v(S ∪ {i}) − v(S))

    Args:
        game: The game (N, v).
        normalize: Divide by Σ β, which gives the Banzhaf power index of a voting game.
        samples: Estimate β from this many random coalitions and their complements. Exact by default.
        seed: Picks those coalitions.
    """
    if samples is None:
        values = np.array([game.marginal_contributions(player).mean() for player in range(game.n)])
    else:
        values = sample_mean(game, _draw, samples, seed)
    if not normalize:
        return values
    if values.sum() == 0:
        raise ValueError("`normalize` needs Banzhaf values with a non-zero sum.")
    return values / values.sum()


def estimate_banzhaf(game: Game, *, error: float, spread: float, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """The Banzhaf values of a game of any size. The arguments are those of `estimate_shapley`."""
    return estimate(game, _draw, error, confidence, spread, seed)


def _draw(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    drawn = rng.random((samples, game.n)) < 0.5
    coalitions = np.stack([drawn, ~drawn])
    # Each coalition as it is, and then with each player's membership toggled.
    variants = coalitions[:, :, None] ^ np.eye(game.n + 1, game.n, k=-1, dtype=bool)
    values = game.values(variants.reshape(-1, game.n)).reshape(2, samples, -1)
    return (np.where(coalitions, 1, -1) * (values[..., :1] - values[..., 1:])).mean(axis=0)
