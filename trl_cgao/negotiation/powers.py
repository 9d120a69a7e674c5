"""Who stands in the way of a step from which everyone gains alike."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls


class Bargain(NamedTuple):
    """What `bargain` finds.

    Attributes:
        powers: ν, summing to 1: the powers under which Nash's bargain is this one. Allies split one power, and whoever
            gains enough from the others' step has none.
        tension: How many times as long a step must be, squared, for the same worst share as among independent ones.
    """

    powers: np.ndarray
    tension: float


def bargain(agreement: np.ndarray, entitlements: np.ndarray) -> Bargain:
    """The bargain of Kalai and Smorodinsky (1975), from the duals of its problem.

    In it the smallest gain is as large as it can be, each counted as a part of what its owner could gain alone, and
    over its entitlement.

    Args:
        agreement: Γ, positive definite.
    """
    lengths = np.sqrt(np.diag(agreement))
    root = cholesky(agreement / np.outer(lengths, lengths))
    duals = nnls(root, solve_triangular(root, entitlements, trans="T"), maxiter=100 * len(lengths))[0]
    powers = duals * entitlements
    return Bargain(powers / powers.sum(), float(duals @ entitlements / (entitlements @ entitlements)))
