"""One round of negotiation: from agreement and gains to weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..game import (
    MAX_EXACT_PLAYERS,
    Objection,
    banzhaf,
    form_coalitions,
    sampled_objection,
    shapley,
    strongest_objection,
)
from .controller import fair_priorities, gain_sizes
from .options import NegotiationOptions
from .powers import bargaining_powers
from .step_game import StepGame, divide
from .weightings.base import Standing, Weighting, redistribute
from .welfare import log_loss

# A squared gradient norm this far below the largest is rounding error.
_NO_SIGNAL = 1e-12


@dataclass(frozen=True)
class Outcome:
    """What `negotiate` decided. Arrays have one entry for each stakeholder.

    Attributes:
        weights: The weights for the next update. They sum to 1.
        shares: The Shapley shares, with `voting_weight` of the Banzhaf shares blended in. They sum to 1.
        powers: How much each stakeholder counts in the consensus loss. They sum to 1.
        allocation: The Shapley values inside each coalition, in the units of `game`.
        coalitions: The best partition of `game`, as tuples of stakeholders' indices.
        game: The cooperative game over this step.
        fairness_loss: The fairness loss of the gains, before `fairness_weight`.
        consensus_loss: The consensus loss of the gains, before `consensus_weight`.
        debts: The sums of the stakeholders' shortfalls so far, to pass to the next round.
    """

    weights: np.ndarray
    shares: np.ndarray
    powers: np.ndarray
    allocation: np.ndarray
    coalitions: list[tuple[int, ...]]
    game: StepGame
    fairness_loss: float
    consensus_loss: float
    debts: np.ndarray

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
    names: Sequence[str] | None = None,
    previous_weights: ArrayLike | None = None,
    debts: ArrayLike | None = None,
    gain_errors: ArrayLike | None = None,
    gain_trends: ArrayLike | None = None,
    follow_gains: bool = True,
    weighting: str | Weighting = NegotiationOptions.weighting,
    fairness_weight: float = NegotiationOptions.fairness_weight,
    consensus_weight: float = NegotiationOptions.consensus_weight,
    inequality_aversion: float = NegotiationOptions.inequality_aversion,
    conflict_weight: float = NegotiationOptions.conflict_weight,
    voting_weight: float = NegotiationOptions.voting_weight,
    gain_floor: float = NegotiationOptions.gain_floor,
    decay: float = NegotiationOptions.decay,
    worst_group_rate: float = NegotiationOptions.worst_group_rate,
) -> Outcome:
    """Choose n stakeholders' weights for the next update, as the trainers do. It needs no model and no torch.

    Args:
        agreement: (n, n) the inner products of the stakeholders' gradients, at any common scale. Negative eigenvalues,
            which noise causes, are removed. A stakeholder whose own entry is not above 0 keeps its entitlement.
        gains: (n,) each stakeholder's gain so far over the reference policy.
        entitlements: (n,) the claims to gain, at any scale and equal by default. One with 0 is only monitored.
        names: The stakeholders' names, for a weighting of your own. By default their indices.
        previous_weights: (n,) the last update's weights, which `worst_group` builds on. By default the entitlements.
        debts: (n,) the last round's `Outcome.debts`. Without them, only the present gains move the weights.
        gain_errors: (n,) the standard errors of `gains`. The larger they are, the less the weights react.
        gain_trends: (n,) how much `gains` changed in the last update. Acting on it early keeps them from swinging.
        follow_gains: Set it to `False` while the gains may be all noise. Debts then build up, but move no weight.
        weighting: `cgao`, `fixed`, `nash`, `worst_group` or a `Weighting` of your own.
        fairness_weight: Raise it to give more weight to each stakeholder who has gained less.
        consensus_weight: Raise it to give a lone dissenter more, and a majority of allies less.
        inequality_aversion: Raise it to give more weight to whoever gains, but less than the others.
        conflict_weight: Raise it to keep opponents in separate coalitions.
        voting_weight: Raise it from 0 to 1 to replace the Shapley values in the shares with Banzhaf values.
        gain_floor: Raise it to make the weights react less to small gains.
        decay: It is only passed on to the weighting, since one round keeps no running means.
        worst_group_rate: Raise it to make `worst_group` move weight to the worst off faster.

    Returns:
        The weights, with the shares, coalitions and losses behind them.

    Example:
        ```python
        from trl_cgao import negotiate

        # Two allies are ahead, and their opponent is behind.
        outcome = negotiate([[1, 0.9, -0.5], [0.9, 1, -0.5], [-0.5, -0.5, 1]], gains=[0.3, 0.3, -0.1])
        print(outcome.weights, outcome.coalitions)
        ```
    """
    options = NegotiationOptions(
        weighting=weighting,  # type: ignore[arg-type]
        fairness_weight=fairness_weight,
        consensus_weight=consensus_weight,
        inequality_aversion=inequality_aversion,
        conflict_weight=conflict_weight,
        voting_weight=voting_weight,
        gain_floor=gain_floor,
        decay=decay,
        worst_group_rate=worst_group_rate,
    )
    options.check_negotiation_options()
    gains = _finite("`gains`", gains, (max(1, np.size(gains)),))
    n = len(gains)
    entitlements = _proportions("`entitlements`", np.ones(n) if entitlements is None else entitlements, n)
    previous = entitlements if previous_weights is None else _proportions("`previous_weights`", previous_weights, n)
    entitled = entitlements > 0
    agreement, active = _clean_agreement(_finite("`agreement`", agreement, (n, n)), entitled)

    game = StepGame(agreement, entitlements * active, conflict_weight)
    coalitions = form_coalitions(game)
    allocation = divide(game, coalitions, shapley)
    shares = redistribute(entitlements, active, allocation[active])
    if voting_weight:
        voting_shares = redistribute(entitlements, active, divide(game, coalitions, banzhaf)[active])
        shares += voting_weight * (voting_shares - shares)

    powers, priorities = entitlements, np.ones(n)
    debts, errors, trends = (
        np.zeros(n) if given is None else _finite(f"`{name}`", given, (n,))
        for name, given in [("debts", debts), ("gain_errors", gain_errors), ("gain_trends", gain_trends)]
    )
    if active.any():
        own_powers = bargaining_powers(agreement[np.ix_(active, active)], entitlements[active])
        powers = redistribute(entitlements, active, own_powers)
    # The two losses differ only in how much each stakeholder's log gain counts.
    claims = fairness_weight * entitlements + consensus_weight * powers
    if claims[active].any():
        sizes = gain_sizes(gains, errors, gain_floor)
        pressure, debts[active] = fair_priorities(
            gains[active], trends[active], sizes[active], claims[active], debts[active], inequality_aversion
        )
        priorities[active] = pressure if follow_gains else 1

    scaled_gains = gains / (np.abs(gains[entitled]).mean() + gain_floor)
    names = list(map(str, range(n)) if names is None else names)
    standing = Standing(
        names,
        entitlements,
        gains,
        scaled_gains,
        agreement,
        active,
        shares,
        powers,
        claims,
        priorities,
        previous,
        options,
    )
    chosen = options.weighting_rule.weights(standing)
    weights = _proportions(f"The weights from {options.weighting_name}, one for each of {names},", chosen, n)
    losses = log_loss(scaled_gains, entitlements), log_loss(scaled_gains, powers)
    return Outcome(weights, shares, powers, allocation, coalitions, game, *losses, debts)


def _clean_agreement(agreement: np.ndarray, entitled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`agreement` made positive semi-definite with a mean diagonal of 1 over those with a signal, and who they are."""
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


def _finite(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    if values is None or isinstance(values, dict):
        raise ValueError(f"{name} must be a list or an array, got {values!r}.")
    array = np.array(values, dtype=float)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array.tolist()}.")
    return array


def _proportions(name: str, values: ArrayLike, n: int) -> np.ndarray:
    array = _finite(name, values, (n,))
    if (array < 0).any() or not array.any():
        raise ValueError(f"{name} must be at least 0 and not all 0, got {array.tolist()}.")
    array /= array.max()
    return array / array.sum()
