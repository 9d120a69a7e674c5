"""Shapley and Banzhaf values of a run's last game."""

from typing import NamedTuple

import numpy as np

from ..game import MAX_EXACT_PLAYERS, banzhaf, estimate_banzhaf, estimate_shapley, shapley
from ..negotiation import negotiate
from ..records import Record

CONFIDENCE = 0.95
# The error to aim for, beside the mean value; and beside the spread, which bounds the time to a few seconds.
_PART_OF_MEAN, _PART_OF_SPREAD = 0.1, 0.002


class Power(NamedTuple):
    """Values inside each coalition, as parts of all coalitions' value. `error` bounds both kinds, and 0 is exact."""

    shapley: np.ndarray
    banzhaf: np.ndarray
    error: float
    samples: int
    total: float


def power_in(run: Record) -> Power:
    names = list(run["entitlements"])
    playing = ~np.isin(names, run.get("null_players", []))
    agreement = np.array(run["agreement"]) * np.outer(playing, playing)
    options = {"weighting": "fixed", "conflict_weight": run["options"]["conflict_weight"]}
    outcome = negotiate(agreement, np.zeros(len(names)), list(run["entitlements"].values()), **options)
    values, error, samples = np.zeros((2, len(names))), 0.0, 0
    large = [coalition for coalition in outcome.coalitions if len(coalition) > MAX_EXACT_PLAYERS]
    for coalition in outcome.coalitions:
        game = outcome.game.subgame(coalition)
        if coalition not in large:
            values[:, coalition] = shapley(game), banzhaf(game)
            continue
        allowed = max(_PART_OF_MEAN * game.value(range(game.n)) / game.n, _PART_OF_SPREAD * game.spread)
        each = 1 - (1 - CONFIDENCE) / (2 * len(large))
        for row, rule in zip(values, (estimate_shapley, estimate_banzhaf), strict=True):
            estimate = rule(game, error=allowed, spread=game.spread, confidence=each)
            row[list(coalition)], error, samples = estimate.values, max(error, allowed), samples + estimate.samples
    total = float(outcome.allocation.sum()) or 1.0
    return Power(values[0] / total, values[1] / total, error / total, samples, total)
