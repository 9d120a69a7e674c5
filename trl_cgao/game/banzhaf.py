"""The Banzhaf value (Banzhaf, 1965)."""

import numpy as np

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
        values = _sampled(game, samples, np.random.default_rng(seed))
    if not normalize:
        return values
    if values.sum() == 0:
        raise ValueError("`normalize` needs Banzhaf values with a non-zero sum.")
    return values / values.sum()


def _sampled(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    if samples < 1:
        raise ValueError(f"`samples` must be at least 1, got {samples}.")
    drawn = rng.random((samples, game.n)) < 0.5
    coalitions = np.concatenate([drawn, ~drawn])
    as_drawn = game.values(coalitions)
    toggled = np.stack([game.values(coalitions ^ player) for player in np.eye(game.n, dtype=bool)], axis=1)
    return (np.where(coalitions, 1, -1) * (as_drawn[:, None] - toggled)).mean(axis=0)
