import numpy as np

from ..powers import RIDGE
from .base import Standing, Weighting

_MAX_NEWTON_STEPS = 100


class Nash(Weighting):
    """The Nash bargaining solution over the next step (Navon et al., 2022). It ignores the gains so far."""

    needs_agreement = True
    needs_gains = False

    def weights(self, standing: Standing) -> np.ndarray:
        playing = standing.has_signal
        agreement = standing.agreement[np.ix_(playing, playing)] + RIDGE * np.eye(playing.sum())
        return standing.divide(_solve(agreement, standing.entitlements[playing]))


def _solve(agreement: np.ndarray, entitlements: np.ndarray) -> np.ndarray:
    """The positive weights c with `agreement @ c == entitlements / c`, by Newton's method."""
    weights = np.sqrt(entitlements)
    for _ in range(_MAX_NEWTON_STEPS):
        hessian = agreement + np.diag(entitlements / weights**2)
        step = np.linalg.solve(hessian, agreement @ weights - entitlements / weights)
        if (np.abs(step) <= 1e-10 * weights).all():
            break
        # No step takes away more than half of a weight, so all stay positive.
        weights = weights - step / max(1, 2 * (step / weights).max())
    return weights
