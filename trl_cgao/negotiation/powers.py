"""Bargaining powers: how much each stakeholder stands in the way of a step from which all gain alike."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls


class Bargain(NamedTuple):
    """What `bargain` finds.

    Attributes:
        powers: The powers, summing to 1, under which Nash's bargain is this one. Allies split one power, and whoever
            gains enough from the others' step has none.
        tension: How much harder it is to serve everyone than if they were independent, as a ratio of squared step
            lengths. It is 10 for two stakeholders at a cosine of −0.9.
    """

    powers: np.ndarray
    tension: float


def bargain(agreement: np.ndarray, entitlements: np.ndarray) -> Bargain:
    """The bargain of Kalai and Smorodinsky (1975), from the duals of its problem.

    It makes the worst normalised gain, over its owner's entitlement, as large as it can be. A normalised gain is a
    stakeholder's gain divided by what it would gain if the step were for it alone.

    Args:
        agreement: (n, n), positive definite.
    """
    lengths = np.sqrt(np.diag(agreement))
    root = cholesky(agreement / np.outer(lengths, lengths))
    duals = nnls(root, solve_triangular(root, entitlements, trans="T"), maxiter=100 * len(lengths))[0]
    powers = duals * entitlements
    return Bargain(powers / powers.sum(), float(duals @ entitlements / (entitlements @ entitlements)))
