"""Who stands in the way of a step from which everyone gains alike."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls


def bargaining_powers(agreement: np.ndarray, entitlements: np.ndarray) -> np.ndarray:
    """ν, summing to 1: the powers under which Nash's bargain is that of Kalai and Smorodinsky (1975).

    In that bargain the smallest gain is as large as it can be, each counted as a part of what its owner could gain
    alone, and over its entitlement. ν is the duals of that problem: allies split one power, and whoever gains enough
    from the others' step has none.

    Args:
        agreement: Γ, positive definite.
    """
    powers = _duals(agreement, entitlements) * entitlements
    return powers / powers.sum()


def tension(agreement: np.ndarray, entitlements: np.ndarray) -> float:
    """How many times as long a step must be, squared, for the same worst share as among independent stakeholders."""
    return float(_duals(agreement, entitlements) @ entitlements / (entitlements @ entitlements))


def _duals(agreement: np.ndarray, entitlements: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.diag(agreement))
    root = cholesky(agreement / np.outer(lengths, lengths))
    return nnls(root, solve_triangular(root, entitlements, trans="T"), maxiter=100 * len(lengths))[0]
