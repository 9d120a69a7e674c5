"""Holding each gain above its stakeholder's `min_gain`, by a Lagrange multiplier that is added to its weight.

A multiplier is a proportional-integral controller (Stooke et al., 2020). Gains respond late, so they would swing under
the integral part alone.
"""

import numpy as np

_MAX_MULTIPLIER = 10.0
_PROPORTIONAL_RATE, _INTEGRAL_RATE = 3.0, 0.25
# Gains are measured with noise, so aiming at the minimum itself would miss it half of the time.
_HEADROOM = 0.2
# A shortfall is relative to the minimum gain plus this many times `gain_floor`, since the minimum may be 0.
_LEAST_SCALE_IN_GAIN_FLOORS = 5


def shortfalls(gains: np.ndarray, min_gains: np.ndarray, gain_floor: float) -> np.ndarray:
    """How far each gain is below its aim, relative to its minimum. It is 0 where `min_gains` is NaN, for none."""
    scales = np.abs(min_gains) + _LEAST_SCALE_IN_GAIN_FLOORS * gain_floor
    return np.nan_to_num((min_gains - gains) / scales + _HEADROOM)


def integrate(integrals: np.ndarray, shortfalls: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The multipliers' integral part after one more update. It grows only as far as more weight could help."""
    room = np.where(shortfalls > 0, 1 - weights, 1)
    return np.clip(integrals + _INTEGRAL_RATE * room * shortfalls, 0, _MAX_MULTIPLIER)


def multipliers(integrals: np.ndarray, shortfalls: np.ndarray) -> np.ndarray:
    return np.clip(integrals + _PROPORTIONAL_RATE * shortfalls, 0, _MAX_MULTIPLIER)
