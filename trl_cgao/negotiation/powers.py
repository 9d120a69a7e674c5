"""Bargaining powers: how much each stakeholder stands in the way of a step from which all gain alike."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls

# Added to the agreement's diagonal, so that a bargain has one solution even among identical stakeholders.
RIDGE = 0.02


def bargaining_powers(agreement: np.ndarray, entitlements: np.ndarray) -> np.ndarray:
    """The powers, summing to 1, under which Nash's bargain is that of Kalai and Smorodinsky (1975).

    Theirs makes the worst normalised gain, over its owner's entitlement, as large as it can be. A normalised gain is a
    stakeholder's gain divided by what it would gain if the step were for it alone. The powers come from the duals of
    that problem. Allies split one power, and whoever gains enough from the others' step has none.

    Args:
        agreement: (n, n), positive semi-definite.
    """
    agreement = agreement + RIDGE * np.eye(len(agreement))
    entitlements = entitlements / entitlements.max()
    lengths = np.sqrt(np.diag(agreement))
    root = cholesky(agreement / np.outer(lengths, lengths))
    duals = nnls(root, solve_triangular(root, entitlements, trans="T"), maxiter=100 * len(lengths))[0]
    return duals * entitlements / (duals @ entitlements)
