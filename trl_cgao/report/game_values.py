"""Shapley and Banzhaf values of a run's last game."""

from typing import NamedTuple

import numpy as np

from ..game import MAX_EXACT_PLAYERS, banzhaf, estimate_banzhaf, estimate_shapley, shapley
from ..negotiation import negotiate
from ..records import Record

CONFIDENCE = 0.95
# Estimates aim at an error of the first fraction of the mean value. The error may always be the second fraction of the
# game's spread, which limits the time to a few seconds.
_ERROR_OF_MEAN, _ERROR_OF_SPREAD = 0.1, 0.002


class GameValues(NamedTuple):
    """Each stakeholder's values within its coalition, as fractions of the `total` value of all coalitions.

    `error` bounds the error of both kinds of value, and is 0 if they are exact.
    """

    shapley: np.ndarray
    banzhaf: np.ndarray
    error: float
    samples: int
    total: float


def game_values(run: Record) -> GameValues:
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
        allowed = max(_ERROR_OF_MEAN * game.value(range(game.n)) / game.n, _ERROR_OF_SPREAD * game.spread)
        each = 1 - (1 - CONFIDENCE) / (2 * len(large))
        for row, rule in zip(values, (estimate_shapley, estimate_banzhaf), strict=True):
            estimate = rule(game, error=allowed, spread=game.spread, confidence=each)
            row[list(coalition)], error, samples = estimate.values, max(error, allowed), samples + estimate.samples
    total = float(outcome.allocation.sum()) or 1.0
    return GameValues(values[0] / total, values[1] / total, error / total, samples, total)
