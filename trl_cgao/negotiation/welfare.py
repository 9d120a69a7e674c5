"""One number for how well everyone is doing."""

import numpy as np


def nash_welfare(gains: np.ndarray, entitlements: np.ndarray) -> float:
    """The geometric mean of the gains, weighted by entitlement. If any is not above 0, the worst gain instead.

    The mean falls to 0 with the worst gain, so the two parts join up, and no one's gain makes up for another's loss.
    """
    gains, weights = gains[entitlements > 0], entitlements[entitlements > 0]
    return float(np.exp(np.average(np.log(gains), weights=weights)) if gains.min() > 0 else gains.min())
