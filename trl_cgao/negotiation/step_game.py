"""The game that stakeholders play over one optimizer step, and the shares that it gives them."""

from collections.abc import Callable, Collection

import numpy as np

from ..game import MAX_EXACT_PLAYERS, Game

_SAMPLES = 64


class StepGame(Game):
    """The game in which a coalition S spends its part of the step, ‖d‖² ≤ w(S), on itself.

    With m_i = w_i Σ_{j∈S} w_j G_ij and q = Σ_{i∈S} m_i, its best step gives member i the gain m_i·sqrt(w(S)/q).
    v(S) is the sum of those gains, less λ times the sum of the losses among them.

    Args:
        agreement: G in the formula, (n, n), positive semi-definite.
        entitlements: w in the formula, (n,), summing to at most 1.
        conflict_weight: λ, what a coalition pays for each unit that its own members lose.
    """

    def __init__(self, agreement: np.ndarray, entitlements: np.ndarray, conflict_weight: float) -> None:
        self._agreement, self._entitlements, self._conflict_weight = agreement, entitlements, conflict_weight
        self._weighted_agreement = agreement * np.outer(entitlements, entitlements)
        super().__init__(len(entitlements), self._values)

    def subgame(self, players: Collection[int]) -> StepGame:
        if (members := list(players)) == list(range(self.n)):
            return self
        return StepGame(self._agreement[np.ix_(members, members)], self._entitlements[members], self._conflict_weight)

    @property
    def spread(self) -> float:
        """A bound on the difference between two marginal contributions of one player."""
        lengths, w = np.sqrt(np.diag(self._agreement).clip(min=0)), self._entitlements
        # Joining moves the pooled direction by at most w_i·‖g_i‖, and adds w_i to the budget under the square root.
        from_gains = (2 * w * lengths + w * lengths.max() / 2).max()
        # Only those with an opponent can lose, and a best step loses no more than it gains.
        conflict = min(w @ (lengths * (self._agreement < 0).any(axis=1)), w @ lengths / 2)
        return float(np.sqrt(w.sum()) * (from_gains + 2 * self._conflict_weight * conflict))

    def _values(self, members: np.ndarray) -> np.ndarray:
        inside = members.astype(float)
        m = inside @ self._weighted_agreement
        q = np.vecdot(m, inside)
        # Exact opposites cancel only up to rounding error, and the division would blow that up.
        moves = q > 1e-12 * (inside @ np.diag(self._weighted_agreement))
        step = np.sqrt(np.divide(inside @ self._entitlements, q, out=np.zeros_like(q), where=moves))
        return step * (q + self._conflict_weight * np.vecdot(np.minimum(m, 0, out=m), inside))


def divide(game: Game, coalitions: list[tuple[int, ...]], rule: Callable[..., np.ndarray]) -> np.ndarray:
    """Each player's value under `rule` (`shapley` or `banzhaf`), in the game inside its own coalition."""
    values = np.zeros(game.n)
    for coalition in coalitions:
        samples = None if len(coalition) <= MAX_EXACT_PLAYERS else _SAMPLES
        values[list(coalition)] = rule(game.subgame(coalition), samples=samples)
    return values
