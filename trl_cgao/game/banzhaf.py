"""The Banzhaf value (Banzhaf, 1965)."""

import numpy as np

from .estimate import Estimate, estimate, sample_mean
from .game import Game


def banzhaf(game: Game, *, normalize: bool = False, samples: int | None = None, seed: int = 0) -> np.ndarray:
    """Compute each player's Banzhaf value: what it adds, averaged over all coalitions of the others.

    β_i = 2¹⁻ⁿ Σ_S (v(S ∪ {i}) − v(S))

    Args:
        game: The game.
        normalize: Whether to scale the values so that they sum to 1. For a voting game, that is the Banzhaf power
            index.
        samples: If given, the values are estimated from this many random coalitions and their complements. Raising it
            makes them more accurate, and takes longer. By default they are exact, which allows at most 20 players.
        seed: Seeds the random coalitions.

    Returns:
        An array with one value for each player.

    Example:

    ```python
    from trl_cgao.game import Game, banzhaf

    gloves = Game.from_table({(0, 1): 1, (0, 2): 1, (0, 1, 2): 1})  # player 0 needs either of the others
    print(banzhaf(gloves, normalize=True))  # [0.6 0.2 0.2]
    ```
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
    """Estimate the Banzhaf values of a game of any size, from as many samples as the wanted accuracy needs.

    Args:
        game: The game.
        error: The most by which any value may be wrong. Raising it saves samples: doubling it saves up to three
            quarters of them.
        spread: An upper bound on the difference between any two marginal contributions of one player. If no player ever
            lowers a coalition's value, the value of all players together is such a bound. Raising it takes more
            samples, but `error` is not guaranteed if it is too low.
        confidence: The probability that all values are within `error` at once. Raising it takes more samples.
        seed: Seeds the samples.

    Returns:
        An `Estimate`, with the `values` and the number of `samples` that were drawn.

    Example:

    ```python
    from trl_cgao.game import Game, estimate_banzhaf

    game = Game.from_function(30, lambda coalition: (len(coalition) / 30) ** 2)
    print(estimate_banzhaf(game, error=0.01, spread=2 / 30).values[0].round(2))  # 0.03
    ```
    """
    return estimate(game, _draw, error, confidence, spread, seed)


def _draw(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    drawn = rng.random((samples, game.n)) < 0.5
    coalitions = np.stack([drawn, ~drawn])
    # Each coalition as it is, and then with each player's membership toggled.
    variants = coalitions[:, :, None] ^ np.eye(game.n + 1, game.n, k=-1, dtype=bool)
    values = game.values(variants.reshape(-1, game.n)).reshape(2, samples, -1)
    return (np.where(coalitions, 1, -1) * (values[..., :1] - values[..., 1:])).mean(axis=0)
