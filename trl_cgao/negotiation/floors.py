"""Guaranteed gains, U_i ≥ min_gain_i, enforced by Lagrange multipliers on the weights.

A multiplier is a PI controller (Stooke et al., 2020). Gains respond late, so with dual ascent alone they would swing.
"""

import numpy as np

_MAX_MULTIPLIER = 10.0
_PROPORTIONAL, _INTEGRAL = 3.0, 0.25
# Gains are measured with noise, so aiming at the floor itself would miss it half of the time.
_HEADROOM = 0.2
_LEAST_SCALE_IN_GAIN_FLOORS = 5


def shortfalls(gains: np.ndarray, floors: np.ndarray, gain_floor: float) -> np.ndarray:
    """How far each gain is below its aim, relative to the floor's size. 0 where `floors` is NaN, for none."""
    return np.nan_to_num((floors - gains) / (np.abs(floors) + _LEAST_SCALE_IN_GAIN_FLOORS * gain_floor) + _HEADROOM)


def add_to_debts(debts: np.ndarray, shortfalls: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The multipliers' integral part. It grows only as far as more weight could help."""
    room = np.where(shortfalls > 0, 1 - weights, 1)
    return np.clip(debts + _INTEGRAL * room * shortfalls, 0, _MAX_MULTIPLIER)


def multipliers(debts: np.ndarray, shortfalls: np.ndarray) -> np.ndarray:
    return np.clip(debts + _PROPORTIONAL * shortfalls, 0, _MAX_MULTIPLIER)


def enforce(weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    return (weights + multipliers) / (1 + multipliers.sum())
