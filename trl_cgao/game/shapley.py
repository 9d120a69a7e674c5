"""The Shapley value (Shapley, 1953)."""

import numpy as np
from scipy.special import comb

from .estimate import Estimate, estimate, sample_mean
from .game import Game


def shapley(game: Game, *, samples: int | None = None, seed: int = 0) -> np.ndarray:
    """Compute each player's Shapley value: what it adds, averaged over all orders in which the players can join.

    φ_i = Σ_S |S|! (n − |S| − 1)! / n! · (v(S ∪ {i}) − v(S))

    Args:
        game: The game.
        samples: If given, the values are estimated from this many random orders and their reverses. Raising it makes
            them more accurate, and takes longer. By default they are exact, which allows at most 20 players.
        seed: Seeds the random orders.

    Returns:
        An array with one value for each player. The values sum to that of the coalition of all players.

    Example:

    ```python
    from trl_cgao.game import Game, shapley

    gloves = Game.from_table({(0, 1): 1, (0, 2): 1, (0, 1, 2): 1})  # player 0 needs either of the others
    print(shapley(gloves).round(2))  # [0.67 0.17 0.17]
    ```
    """
    if samples is not None:
        return sample_mean(game, _draw, samples, seed)
    weight_by_size = 1 / (game.n * comb(game.n - 1, np.arange(game.n)))
    weights = weight_by_size[np.bitwise_count(np.arange(1 << (game.n - 1)))]
    return np.array([weights @ game.marginal_contributions(player) for player in range(game.n)])


def estimate_shapley(game: Game, *, error: float, spread: float, confidence: float = 0.95, seed: int = 0) -> Estimate:
    """Estimate the Shapley values of a game of any size, from as many samples as the wanted accuracy needs.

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
    from trl_cgao.game import Game, estimate_shapley

    game = Game.from_function(30, lambda coalition: (len(coalition) / 30) ** 2)
    print(estimate_shapley(game, error=0.01, spread=2 / 30).values[0].round(2))  # 0.03
    ```
    """
    return estimate(game, _draw, error, confidence, spread, seed)


def _draw(game: Game, samples: int, rng: np.random.Generator) -> np.ndarray:
    order = rng.permuted(np.tile(np.arange(game.n), (samples, 1)), axis=1)
    arrivals = np.stack([order, game.n - 1 - order])
    growing_coalitions = arrivals[:, :, None] < np.arange(game.n + 1)[:, None]
    values = game.values(growing_coalitions.reshape(-1, game.n)).reshape(2, samples, -1)
    return np.take_along_axis(np.diff(values), arrivals, axis=2).mean(axis=0)
