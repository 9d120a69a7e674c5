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
    """A coalition, and how much more it could get alone than its members are given: v(S) − x(S)."""

    coalition: tuple[int, ...]
    excess: float


class LeastCore(NamedTuple):
    """The smallest bound ε on every coalition's excess, and an allocation that meets it."""

    epsilon: float
    allocation: np.ndarray


def strongest_objection(game: Game, allocation: ArrayLike) -> Objection | None:
    """The coalition that gains most by refusing `allocation`, or None if none gains."""
    excesses = _excesses(game, allocation)
    worst = excesses.argmax()
    if excesses[worst] <= _TOLERANCE * _scale(game):
        return None
    return Objection(players_in(worst), float(excesses[worst]))


def sampled_objection(
    game: Game, allocation: ArrayLike, *, rarity: float = 0.001, confidence: float = 0.95, seed: int = 0
) -> Objection | None:
    """The strongest objection of the single players, of everyone, and of random coalitions, in a game of any size.

    It draws ln(1 / (1 − confidence)) / rarity coalitions, of all sizes alike. So None means, with `confidence`, that
    a random coalition objects with a probability below `rarity`.
    """
    check_confidence(confidence)
    if not 0 < rarity < 1:
        raise ValueError(f"`rarity` must be between 0 and 1, got {rarity}.")
    rng, samples = np.random.default_rng(seed), math.ceil(-math.log(1 - confidence) / rarity)
    drawn = rng.random((samples, game.n)) < rng.random((samples, 1))
    members = np.vstack([np.eye(game.n, dtype=bool), np.ones(game.n, dtype=bool), drawn])
    values = game.values(members)
    excesses = values - members @ _checked(game, allocation)
    if excesses.max() <= _TOLERANCE * np.abs(values).max():
        return None
    return Objection(tuple(np.flatnonzero(members[excesses.argmax()]).tolist()), float(excesses.max()))


def in_core(game: Game, allocation: ArrayLike) -> bool:
    """Whether `allocation` hands out exactly v(N) and no coalition objects to it."""
    affordable = np.sum(allocation) <= game.table[-1] + _TOLERANCE * _scale(game)
    return strongest_objection(game, allocation) is None and bool(affordable)


def least_core(game: Game) -> LeastCore:
    """Minimise ε subject to x(N) = v(N) and v(S) − x(S) ≤ ε for all other S. The core is empty if ε > 0."""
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
    shares, table, given = _checked(game, allocation), game.table, np.zeros(1)
    for share in shares:
        given = np.concatenate([given, given + share])
    return table - given


def _checked(game: Game, allocation: ArrayLike) -> np.ndarray:
    shares = np.asarray(allocation, dtype=float)
    if shares.shape != (game.n,) or not np.isfinite(shares).all():
        raise ValueError(f"`allocation` must hold {game.n} finite numbers, got {shares}.")
    return shares


def _scale(game: Game) -> float:
    return float(np.abs(game.table).max()) or 1.0
