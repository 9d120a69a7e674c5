"""The game that stakeholders play over one optimizer step, and the shares that it gives them."""

from collections.abc import Callable

import numpy as np

from ..game import Game

_MAX_EXACT_COALITION = 12
_SAMPLES = 64


def step_game(agreement: np.ndarray, entitlements: np.ndarray, conflict_weight: float) -> Game:
    """The game in which a coalition S spends its part of the step, ‖d‖² ≤ w(S), on itself.

    With m_i = w_i Σ_{j∈S} w_j G_ij and q = Σ_{i∈S} m_i, its best step gives member i the gain m_i·sqrt(w(S)/q).
    v(S) is the sum of those gains, less λ times the sum of the losses among them.

    Args:
        agreement: G, (n, n), positive semi-definite.
        entitlements: w, (n,), summing to 1.
        conflict_weight: λ.
    """
    pull = agreement * np.outer(entitlements, entitlements)
    own_pull = np.diag(pull)

    def values(members: np.ndarray) -> np.ndarray:
        inside = members.astype(float)
        m = (inside @ pull) * inside
        q = m.sum(axis=1)
        # Exact opposites cancel only up to rounding error, and the division would blow that up.
        moves = q > 1e-12 * (inside @ own_pull)
        step = np.sqrt(np.divide(inside @ entitlements, q, out=np.zeros_like(q), where=moves))
        return step * (q + conflict_weight * np.minimum(m, 0).sum(axis=1))

    return Game(len(entitlements), values)


def divide(game: Game, coalitions: list[tuple[int, ...]], rule: Callable[..., np.ndarray]) -> np.ndarray:
    """Each player's value under `rule` (`shapley` or `banzhaf`), in the game inside its own coalition."""
    values = np.zeros(game.n)
    for coalition in coalitions:
        samples = None if len(coalition) <= _MAX_EXACT_COALITION else _SAMPLES
        values[list(coalition)] = rule(game.subgame(coalition), samples=samples)
    return values
