"""The convex problem whose solution is the weights: stay near the Shapley shares, and leave nobody behind."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

if TYPE_CHECKING:
    from .weightings.base import Standing

# Added to the agreement's diagonal, so that the problem has one solution even among identical stakeholders.
RIDGE = 0.02
# Below this payoff the logarithm goes on as a parabola, so that a stakeholder who has lost has a finite cost.
_LOG_KNEE = 0.25
# No weight falls below this part of its Shapley share.
_LEAST_PART_OF_SHARE = 0.1
_MAX_NEWTON_STEPS = 100


def best_weights(standing: "Standing", gains: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """The weights that minimise the `Objective`. A stakeholder without a signal keeps its entitlement.

    Args:
        gains: (n,) the payoffs before the step.
        claims: (n,) how much each stakeholder's log payoff counts.
    """
    active, entitlements = standing.has_signal, standing.entitlements
    if active.sum() < 2:
        return entitlements
    agreement = standing.agreement[np.ix_(active, active)] + RIDGE * np.eye(active.sum())
    total = entitlements[active].sum()
    shares, claims = standing.shares[active] / total, claims[active] / total
    objective = Objective(agreement, gains[active], shares, claims, standing.lookahead)
    weights = redistribute(entitlements, active, objective.minimize())
    # The response that is predicted for a signal below the ridge is mostly the ridge's own.
    return _fade_to_entitlements(weights, entitlements, np.minimum(np.diag(standing.agreement) / RIDGE, 1))


def redistribute(entitlements: np.ndarray, active: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide the `active` stakeholders' entitlements in proportion to their `values`. The others keep their own."""
    result, positive = entitlements.copy(), np.maximum(values, 0)
    if positive.any():
        result[active] = entitlements[active].sum() * positive / positive.sum()
    return result


def _fade_to_entitlements(weights: np.ndarray, entitlements: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Move weights towards the entitlements as `signal` falls from 1 to 0. Those with a full signal take the rest."""
    faded, full = entitlements + signal * (weights - entitlements), signal == 1
    if (rest := 1 - faded[~full].sum()) > 0 and faded[full].any():
        faded[full] *= rest / faded[full].sum()
    return faded


def log_loss(payoffs: np.ndarray, claims: np.ndarray) -> float:
    """−Σ claims·log(payoffs). It never asks anyone to gain less, and above the knee it ignores the units of gains."""
    return float(-claims @ _soft_log(payoffs)[0])


@dataclass(frozen=True)
class Objective:
    """The squared distance of the weights from the shares, plus the `log_loss` of the payoffs after one more step.

    The distance is measured by `agreement`, which must be positive definite. docs/method.md has the formula.
    """

    agreement: np.ndarray
    gains: np.ndarray
    shares: np.ndarray
    claims: np.ndarray
    lookahead: float

    def payoffs(self, weights: np.ndarray) -> np.ndarray:
        return self.gains + self.lookahead * self.agreement @ weights

    def __call__(self, weights: np.ndarray) -> float:
        away = weights - self.shares
        return self.lookahead / 2 * float(away @ self.agreement @ away) + log_loss(self.payoffs(weights), self.claims)

    def minimize(self) -> np.ndarray:
        """The best weights, not normalised, by damped Newton steps.

        The agreement is badly conditioned among close allies, and quasi-Newton methods then stop early.
        """
        weights = self.shares
        for _ in range(_MAX_NEWTON_STEPS):
            step, current = self._newton_target(weights) - weights, self(weights)
            while self(weights + step) > current + 1e-13 * abs(current) and np.abs(step).max() > 1e-14:
                step /= 2
            weights = weights + step
            if np.abs(step).max() <= 1e-9 * weights.max():
                break
        return weights

    def _newton_target(self, weights: np.ndarray) -> np.ndarray:
        """The minimum, within the bounds, of the objective's quadratic model at `weights`."""
        response, payoffs = self.lookahead * self.agreement, self.payoffs(weights)
        _, slope, curvature = _soft_log(payoffs)
        gradient = response @ (weights - self.shares - self.claims * slope)
        hessian = response - response * (self.claims * curvature) @ response

        lowest, root = _LEAST_PART_OF_SHARE * self.shares, cholesky(hessian)
        target = root @ (weights - lowest) - solve_triangular(root, gradient, trans="T")
        return lowest + nnls(root, target, maxiter=100 * len(weights))[0]


def _soft_log(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """log x, continued as a parabola below the knee, and its first two derivatives."""
    above = np.maximum(x, _LOG_KNEE)
    below = (x - above) / above
    return np.log(above) + below - below**2 / 2, (1 - below) / above, -1 / above**2
