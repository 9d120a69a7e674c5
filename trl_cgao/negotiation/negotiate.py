"""One round of negotiation: from agreement and gains to weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from ..game import (
    MAX_EXACT_PLAYERS,
    Objection,
    banzhaf,
    form_coalitions,
    sampled_objection,
    shapley,
    strongest_objection,
)
from .objective import Objective, log_loss
from .options import NegotiationOptions
from .powers import bargain
from .step_game import StepGame, divide

_RIDGE = 0.02
_NO_SIGNAL = 1e-12
# So large that the shares and the knee of the log stop mattering, which leaves Γc = w/c.
_NASH_FAIRNESS = 1e12
# A weight of exactly 0 could never grow again.
_LEAST_PART_OF_ENTITLEMENT = 1e-6


@dataclass(frozen=True)
class Outcome:
    """What `negotiate` decided. Arrays have one entry for each stakeholder.

    Attributes:
        weights: c, the weights for the next update. They sum to 1.
        shares: s, the Shapley shares, with `voting_weight` of the Banzhaf shares blended in. They sum to 1.
        powers: ν, the weight of each stakeholder in the consensus loss. They sum to 1.
        allocation: The Shapley values inside each coalition, in the units of `game`.
        coalitions: The best partition of `game`.
        game: The game over this step.
        fairness_loss: The fairness loss under `weights`, before δ.
        consensus_loss: The consensus loss under `weights`, before γ.
    """

    weights: np.ndarray
    shares: np.ndarray
    powers: np.ndarray
    allocation: np.ndarray
    coalitions: list[tuple[int, ...]]
    game: StepGame
    fairness_loss: float
    consensus_loss: float

    @property
    def objection(self) -> Objection | None:
        """The coalition that would gain most by refusing `allocation`, or None. Sampled beyond 20 stakeholders."""
        find = strongest_objection if self.game.n <= MAX_EXACT_PLAYERS else sampled_objection
        return find(self.game, self.allocation)


def negotiate(
    agreement: ArrayLike,
    gains: ArrayLike,
    entitlements: ArrayLike | None = None,
    *,
    previous_weights: ArrayLike | None = None,
    damped: bool = False,
    **options: Any,
) -> Outcome:
    """Choose the stakeholders' weights for the next update.

    Args:
        agreement: G, (n, n): the inner products of the directions in which stakeholders pull, at any common scale.
            Negative eigenvalues, which noise causes, are removed. A stakeholder with G_ii ≤ 0 has no signal and keeps
            its entitlement as its weight.
        gains: U, (n,): each stakeholder's gain so far over the reference policy.
        entitlements: w, (n,), at any scale; equal by default. A stakeholder with 0 is only monitored.
        previous_weights: The last step's weights, which `weighting="worst_group"` updates. By default w.
        damped: Whether η grows with the tension between stakeholders. Between near opposites, a small change of weights
            moves the gains by much beside their size, and they would swing.
        **options: Any field of `NegotiationOptions`.
    """
    settings = NegotiationOptions(**options)
    gains = _finite("gains", gains, (max(1, np.size(gains)),))
    n = len(gains)
    entitlements = _proportions("entitlements", np.ones(n) if entitlements is None else entitlements, n)
    previous = entitlements if previous_weights is None else _proportions("previous_weights", previous_weights, n)
    agreement, active = _clean_agreement(_finite("agreement", agreement, (n, n)), entitlements > 0)

    def among_active(values: np.ndarray) -> np.ndarray:
        """Divide the active stakeholders' entitlement in proportion to `values`. The others keep their own."""
        result, positive = entitlements.copy(), np.maximum(values, 0)
        if positive.any():
            result[active] = entitlements[active].sum() * positive / positive.sum()
        return result

    game = StepGame(agreement, entitlements * active, settings.conflict_weight)
    coalitions = form_coalitions(game)
    allocation = divide(game, coalitions, shapley)
    shares = among_active(allocation[active])
    if settings.voting_weight:
        shares += settings.voting_weight * (among_active(divide(game, coalitions, banzhaf)[active]) - shares)

    entitled = entitlements > 0
    scaled_gains = gains / (np.abs(gains[entitled]).mean() + settings.gain_floor)
    ridged = agreement + _RIDGE * np.eye(n)
    block, claims = ridged[np.ix_(active, active)], entitlements[active] / entitlements[active].sum()
    own_powers, tension = bargain(block, claims) if active.any() else (claims, 1.0)
    powers, lookahead = among_active(own_powers), settings.lookahead * (max(1, tension) if damped else 1)
    if settings.weighting == "worst_group":
        weights = _reweight(previous, scaled_gains, entitlements, settings.worst_group_rate)
    elif settings.weighting == "fixed" or active.sum() < 2:
        weights = entitlements
    else:
        if settings.weighting == "nash":
            known, claims = np.zeros(active.sum()), _NASH_FAIRNESS * claims
        else:
            known = scaled_gains[active]
            claims = settings.fairness_weight * claims + settings.consensus_weight * own_powers
        objective = Objective(block, known, shares[active] / shares[active].sum(), claims, lookahead)
        # Below the ridge, the predicted response is mostly the ridge's own, so such a stakeholder fades to no signal.
        weights = _fade(among_active(objective.minimize()), entitlements, np.minimum(np.diag(agreement) / _RIDGE, 1))

    payoffs = (scaled_gains + lookahead * ridged @ weights)[entitled]
    losses = log_loss(payoffs, entitlements[entitled]), log_loss(payoffs, powers[entitled])
    return Outcome(weights, shares, powers, allocation, coalitions, game, *losses)


def _clean_agreement(agreement: np.ndarray, entitled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """G made positive semi-definite with mean diagonal 1 over the active stakeholders, and which those are."""
    agreement = agreement * np.outer(entitled, entitled)
    agreement = agreement / (np.abs(agreement).max() or 1.0)
    active = np.diag(agreement) > _NO_SIGNAL
    cleaned = np.zeros_like(agreement)
    if active.any():
        block = np.ix_(active, active)
        eigenvalues, eigenvectors = np.linalg.eigh((agreement[block] + agreement[block].T) / 2)
        eigenvalues = np.maximum(eigenvalues, 0)
        cleaned[block] = (eigenvectors * eigenvalues / eigenvalues.mean()) @ eigenvectors.T
    return cleaned, active


def _fade(weights: np.ndarray, entitlements: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Move weights towards the entitlements as `signal` falls from 1 to 0. Those with a full signal take the rest."""
    faded, full = entitlements + signal * (weights - entitlements), signal == 1
    if (rest := 1 - faded[~full].sum()) > 0 and faded[full].any():
        faded[full] *= rest / faded[full].sum()
    return faded / faded.sum()


def _reweight(previous: np.ndarray, gains: np.ndarray, entitlements: np.ndarray, rate: float) -> np.ndarray:
    """One exponentiated-gradient step towards whoever is furthest below a gain in proportion to its entitlement."""
    entitled = entitlements > 0
    alive = np.maximum(previous, _LEAST_PART_OF_ENTITLEMENT * entitlements + 1e-300)[entitled]
    own, claims, weights = gains[entitled], entitlements[entitled], np.zeros_like(previous)
    weights[entitled] = softmax(np.log(alive) - rate * (own - claims * (claims @ own) / (claims @ claims)))
    return weights


def _finite(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(values, dtype=float)
    if array.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, got {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"`{name}` must be finite, got {array.tolist()}.")
    return array


def _proportions(name: str, values: ArrayLike, n: int) -> np.ndarray:
    array = _finite(name, values, (n,))
    if (array < 0).any() or not array.any():
        raise ValueError(f"`{name}` must be at least 0 and not all 0, got {array.tolist()}.")
    array /= array.max()
    return array / array.sum()
