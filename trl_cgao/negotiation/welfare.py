"""One number for how well everyone is doing."""

import numpy as np

# Below this gain the logarithm goes on as a parabola, so that a stakeholder who has lost has a finite cost.
_LOG_KNEE = 0.25


def nash_welfare(gains: np.ndarray, entitlements: np.ndarray) -> float:
    """The geometric mean of the gains, weighted by entitlement. If any is not above 0, the worst gain instead.

    The mean falls to 0 with the worst gain, so the two parts join up, and no one's gain makes up for another's loss.
    """
    gains, weights = gains[entitlements > 0], entitlements[entitlements > 0]
    return float(np.exp(np.average(np.log(gains), weights=weights)) if gains.min() > 0 else gains.min())


def log_loss(scaled_gains: np.ndarray, claims: np.ndarray) -> float:
    """−Σ claims·log(gains), as it is logged for the fairness loss and the consensus loss."""
    above = np.maximum(scaled_gains, _LOG_KNEE)
    below = (scaled_gains - above) / above
    return float(-claims @ (np.log(above) + below - below**2 / 2))
