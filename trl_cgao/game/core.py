"""The core (Gillies, 1959) and the least core (Maschler, Peleg and Shapley, 1979)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linprog

from ..checks import check_confidence
from .game import Game, membership, players_in

_TOLERANCE = 1e-9


class Objection(NamedTuple):
    """A coalition that would do better on its own than under some allocation.

    Args:
        coalition: The numbers of its players.
        excess: Its value, less the sum of what the allocation gives its members.

    Example:

    ```python
    from trl_cgao.game import Game, strongest_objection

    coalition, excess = strongest_objection(Game.from_table([0, 1, 0, 3]), [0, 3])
    print(coalition, excess)  # (0,) 1.0
    ```
    """

    coalition: tuple[int, ...]
    excess: float


class LeastCore(NamedTuple):
    """What `least_core` returns.

    Args:
        epsilon: The smallest possible bound on what any coalition could gain by leaving. The core is empty if this is
            above 0.
        allocation: A payoff for each player that meets this bound.

    Example:

    ```python
    from trl_cgao.game import Game, least_core

    epsilon, allocation = least_core(Game.from_table([0, 1, 0, 3]))
    print(epsilon, allocation)  # -1.0 [2. 1.]
    ```
    """

    epsilon: float
    allocation: np.ndarray


def strongest_objection(game: Game, allocation: ArrayLike) -> Objection | None:
    """Find the coalition that would gain most by refusing an allocation and acting on its own.

    Args:
        game: A game of at most 20 players. For more, use `sampled_objection`.
        allocation: The payoff of each player.

    Returns:
        That coalition's `Objection`, or None if no coalition would gain.

    Example:

    ```python
    from trl_cgao.game import Game, strongest_objection

    majority = Game.from_function(3, lambda coalition: len(coalition) >= 2)
    print(strongest_objection(majority, [0.5, 0.25, 0.25]))  # Objection(coalition=(1, 2), excess=0.5)
    ```
    """
    excesses = _excesses(game, allocation)
    worst = excesses.argmax()
    if excesses[worst] <= _TOLERANCE * _scale(game):
        return None
    return Objection(players_in(worst), float(excesses[worst]))


def sampled_objection(
    game: Game, allocation: ArrayLike, *, rarity: float = 0.001, confidence: float = 0.95, seed: int = 0
) -> Objection | None:
    """Search a game of any size for a coalition that would gain by refusing an allocation.

    It tries each player alone, all players together, and ln(1 / (1 − confidence)) / rarity random coalitions, in which
    all sizes are equally likely.

    Args:
        game: The game.
        allocation: The payoff of each player.
        rarity: The search is meant to succeed if at least this fraction of random coalitions object. Raising it makes
            the search faster, and misses more objections.
        confidence: The probability that the search then succeeds. Raising it tries more coalitions.
        seed: Seeds the random coalitions.

    Returns:
        The strongest `Objection` that was found, or None if there was none.

    Example:

    ```python
    from trl_cgao.game import Game, sampled_objection

    game = Game.from_function(30, lambda coalition: (len(coalition) / 30) ** 2)
    print(sampled_objection(game, [1 / 30] * 30))  # None
    ```
    """
    check_confidence(confidence)
    if not 0 < rarity < 1:
        raise ValueError(f"`rarity` must be between 0 and 1, got {rarity}.")
    rng, samples = np.random.default_rng(seed), math.ceil(-math.log(1 - confidence) / rarity)
    drawn = rng.random((samples, game.n)) < rng.random((samples, 1))
    members = np.vstack([np.eye(game.n, dtype=bool), np.ones(game.n, dtype=bool), drawn])
    values = game.values(members)
    excesses = values - members @ _checked_payoffs(game, allocation)
    if excesses.max() <= _TOLERANCE * np.abs(values).max():
        return None
    return Objection(tuple(np.flatnonzero(members[excesses.argmax()]).tolist()), float(excesses.max()))


def in_core(game: Game, allocation: ArrayLike) -> bool:
    """Test whether an allocation is in the core, which means that no coalition would do better on its own.

    Args:
        game: A game of at most 20 players.
        allocation: The payoff of each player.

    Returns:
        Whether the payoffs sum to the value of all players together, and give every coalition at least its value.

    Example:

    ```python
    from trl_cgao.game import Game, in_core

    gloves = Game.from_table({(0, 1): 1, (0, 2): 1, (0, 1, 2): 1})  # player 0 needs either of the others
    print(in_core(gloves, [1, 0, 0]), in_core(gloves, [0.5, 0.25, 0.25]))  # True False
    ```
    """
    affordable = np.asarray(allocation).sum() <= game.table[-1] + _TOLERANCE * _scale(game)
    return strongest_objection(game, allocation) is None and bool(affordable)


def least_core(game: Game) -> LeastCore:
    """Find the allocation under which the most dissatisfied coalition has the least to gain by leaving.

    It minimises ε, such that the payoffs x sum to the value of all players together, and v(S) − x(S) ≤ ε for every
    other non-empty coalition S.

    Args:
        game: A game of at most 20 players.

    Returns:
        A `LeastCore`, with that `epsilon` and that `allocation`.

    Example:

    ```python
    from trl_cgao.game import Game, least_core

    majority = Game.from_function(3, lambda coalition: len(coalition) >= 2)
    print(round(least_core(majority).epsilon, 2))  # 0.33
    ```
    """
    n, scale = game.n, _scale(game)
    if n == 1:
        return LeastCore(0.0, game.table[1:].copy())
    # Few of the 2ⁿ constraints bind, so start from the single players and add the most violated ones.
    masks = 1 << np.arange(n)
    while True:
        solution = linprog(
            c=np.append(np.zeros(n), 1),
            A_ub=-np.column_stack([membership(masks, n), np.ones(len(masks))]),
            b_ub=-game.table[masks] / scale,
            A_eq=[np.append(np.ones(n), 0)],
            b_eq=[game.table[-1] / scale],
            bounds=(None, None),
        ).x
        assert solution is not None, "the program is always feasible and bounded"
        allocation, epsilon = scale * solution[:n], scale * solution[n]
        excesses = _excesses(game, allocation)
        violated = np.setdiff1d(np.flatnonzero(excesses > epsilon + _TOLERANCE * scale), [0, (1 << n) - 1, *masks])
        if not violated.size:
            return LeastCore(0.0 if abs(epsilon) <= _TOLERANCE * scale else float(epsilon), allocation)
        masks = np.append(masks, violated[np.argsort(excesses[violated])[-4 * n :]])


def _excesses(game: Game, allocation: ArrayLike) -> np.ndarray:
    payoffs, table, given = _checked_payoffs(game, allocation), game.table, np.zeros(1)
    for payoff in payoffs:
        given = np.concatenate([given, given + payoff])
    return table - given


def _checked_payoffs(game: Game, allocation: ArrayLike) -> np.ndarray:
    payoffs = np.asarray(allocation, dtype=float)
    if payoffs.shape != (game.n,) or not np.isfinite(payoffs).all():
        raise ValueError(f"`allocation` must hold {game.n} finite numbers, got {payoffs}.")
    return payoffs


def _scale(game: Game) -> float:
    return float(np.abs(game.table).max()) or 1.0
