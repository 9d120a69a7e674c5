"""The convex problem whose solution is the weights: stay near the shares, be fair, and agree."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

_LOG_KNEE = 0.25
_LEAST_PART_OF_SHARE = 0.1
_MAX_NEWTON_STEPS = 100


def log_loss(payoffs: np.ndarray, claims: np.ndarray) -> float:
    """−Σ claims_i·log p_i. It never asks anyone to gain less, and above the knee no unit of gain matters to it."""
    return float(-claims @ _soft_log(payoffs)[0])


@dataclass(frozen=True)
class Objective:
    """(η/2)·(c − s)ᵀ Γ (c − s) − Σ claims_i·log p_i, with the payoffs p = u + η·Γc."""

    agreement: np.ndarray  # Γ, positive definite
    gains: np.ndarray  # u
    shares: np.ndarray  # s
    claims: np.ndarray  # δ·w from the fairness loss, plus γ·ν from the consensus loss
    lookahead: float  # η

    def payoffs(self, weights: np.ndarray) -> np.ndarray:
        return self.gains + self.lookahead * self.agreement @ weights

    def __call__(self, weights: np.ndarray) -> float:
        away = weights - self.shares
        return self.lookahead / 2 * float(away @ self.agreement @ away) + log_loss(self.payoffs(weights), self.claims)

    def minimize(self) -> np.ndarray:
        """The best c ≥ 0.1·s, not normalised, by damped Newton steps.

        Γ is badly conditioned when stakeholders are close allies, and quasi-Newton methods then stop early.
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
    """log x and its two derivatives. Below the knee it goes on as its quadratic, so that losses have a finite cost."""
    above = np.maximum(x, _LOG_KNEE)
    below = (x - above) / above
    return np.log(above) + below - below**2 / 2, (1 - below) / above, -1 / above**2
