"""The feedback from gains to weights: a PID controller on each stakeholder's shortfall (Stooke et al., 2020).

A shortfall is how far a gain lies below what it is due. A debt is the sum of the past shortfalls, and grows for as long
as one lasts, so a loss is repaid. Gains respond late, so a debt alone would make them swing. The shortfall to which the
gains are heading damps that. One controller serves the fair division of gains, and another each constraint.
"""

from typing import NamedTuple

import numpy as np

# The pressure from a shortfall of 1, and the debt that it adds in one update.
_PROPORTIONAL_RATE, _INTEGRAL_RATE = 1.0, 0.12
# A gain's trend is followed this many updates ahead, to make up for the lag that an optimizer's momentum causes.
_UPDATES_AHEAD = 5
# A bounded debt is soon repaid, once a shortfall that nothing could cure has ended.
_LARGEST_DEBT = 4.0
# Gains count as at least this many standard errors in size, so that noise and swings make small shortfalls.
# A minimum gain needs fewer, since its multiplier only ever pushes one way.
_STANDARD_ERRORS, _STANDARD_ERRORS_AT_MINIMUM = 12.0, 3.0
# Gains are measured with noise, so aiming at a minimum gain itself would miss it half of the time.
_MARGIN = 0.2
# The same for a goal, in standard errors. They vanish as a reward reaches its highest score, so 100% is within reach.
_STANDARD_ERRORS_BEYOND_GOAL = 2.0


class Feedback(NamedTuple):
    """A controller's answer to the present gains: its `pressure` on the weights, and the `debts` after this update."""

    pressure: np.ndarray
    debts: np.ndarray


def coming(values: np.ndarray, trends: np.ndarray) -> np.ndarray:
    """Where `values` are heading, from their change in the last update."""
    return values + _UPDATES_AHEAD * trends


def gain_sizes(gains: np.ndarray, errors: np.ndarray, gain_floor: float) -> np.ndarray:
    """The units in which shortfalls are measured, from gains and their standard `errors`."""
    return np.abs(gains) + _STANDARD_ERRORS * errors + gain_floor


def fair_priorities(
    gains: np.ndarray,
    trends: np.ndarray,
    sizes: np.ndarray,
    claims: np.ndarray,
    debts: np.ndarray,
    inequality_aversion: float = 1.0,
) -> Feedback:
    """How much each stakeholder's claim counts. The pressures are these priorities, whose mean by claim is 1.

    The loss −Σ claims·log(gains) is lowest where priority times gain is the same for everyone. So a stakeholder is due
    that common product over its priority, which is never below 0.

    With an `inequality_aversion` of α, the priorities settle at gain to the power of −α instead, as in α-fairness.
    """
    settled = _normalised(debts / inequality_aversion, claims)

    def shortfalls(gains: np.ndarray) -> np.ndarray:
        due = max(0, np.average(settled * gains, weights=claims)) / settled
        return np.clip((due - gains) / sizes.mean(), -1, 1)

    debts = debts + _INTEGRAL_RATE * shortfalls(gains)
    debts = np.maximum(debts - debts.max(), -_LARGEST_DEBT)
    return Feedback(_normalised(debts + _PROPORTIONAL_RATE * shortfalls(coming(gains, trends)), claims), debts)


def min_gain_multipliers(
    gains: np.ndarray, errors: np.ndarray, min_gains: np.ndarray, gain_floor: float, debts: np.ndarray
) -> Feedback:
    """What to add to each weight to hold its gain above its minimum. The pressures are these Lagrange multipliers.

    A minimum of NaN stands for none.
    """
    aims = min_gains + _MARGIN * np.abs(min_gains) + gain_floor
    sizes = np.abs(min_gains) + _STANDARD_ERRORS_AT_MINIMUM * errors + gain_floor
    return _multipliers((aims - gains) / sizes, debts)


def goal_multipliers(surpluses: np.ndarray, errors: np.ndarray, gain_floor: float, debts: np.ndarray) -> Feedback:
    """The same for goals, from how far beyond its goal each mean reward is `coming` to lie, in units of gain.

    A surplus of NaN stands for no goal.
    """
    sizes = _STANDARD_ERRORS_AT_MINIMUM * errors + gain_floor
    return _multipliers((_STANDARD_ERRORS_BEYOND_GOAL * errors - surpluses) / sizes, debts)


def _multipliers(shortfalls: np.ndarray, debts: np.ndarray) -> Feedback:
    shortfalls = np.nan_to_num(np.clip(shortfalls, -1, 1))
    debts = np.clip(debts + _INTEGRAL_RATE * shortfalls, 0, _LARGEST_DEBT)
    return Feedback(np.maximum(debts + _PROPORTIONAL_RATE * shortfalls, 0), debts)


def _normalised(log_priorities: np.ndarray, claims: np.ndarray) -> np.ndarray:
    priorities = np.exp(log_priorities - log_priorities.max())
    return priorities / np.average(priorities, weights=claims)
