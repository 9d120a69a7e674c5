"""The running means that a trainer carries from one round of negotiation to the next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ..stakeholder import Stakeholder
from . import min_gains
from .negotiate import negotiate
from .options import NegotiationOptions
from .random_labels import looks_random
from .running_mean import State, add_gradients, empty_gradient_sums, products_across_steps, ratio

# The weights follow gains that forget this many times as fast as the logged ones. A lag would make the weights swing,
# whereas the optimizer averages their noise away.
_RECENT_FORGETTING = 4
# This part of the noise in a stakeholder's mean gradient counts as a direction that no other stakeholder shares.
_NOISE_COUNTED_AS_SIGNAL = 0.3


class Measurement(NamedTuple):
    """One update's sums over each of n stakeholders' samples, from all micro-batches and processes.

    Attributes:
        counts: (n,) the number of samples.
        gains: (n,) the sum of their gains.
        directions: (n, width) gradients or advantages, whose inner products show who agrees with whom.
        signal_statistics: The `sum_statistics` that show random labels. None if the samples were trained on before.
        influence: (n,) how much each stakeholder counts in stock TRL's update, at any scale.
    """

    counts: np.ndarray
    gains: np.ndarray
    directions: np.ndarray
    signal_statistics: np.ndarray | None = None
    influence: np.ndarray | None = None


class Negotiator(ABC):
    """Keeps decayed sums of the measurements, and negotiates the weights anew after each.

    Dividing by decayed counts makes every sample count alike, however few of them one update brings.

    Attributes:
        outcome: The latest round of negotiation.
        multipliers: (n,) what is added to its weights to meet the minimum gains.
        weights: (n,) the weights for the next update.
    """

    # See `looks_random` and `negotiate`.
    clear_z_score: ClassVar[float]
    damped: ClassVar[bool]

    def __init__(self, stakeholders: Sequence[Stakeholder], options: NegotiationOptions, state: State) -> None:
        self.options, self.names = options, [stakeholder.name for stakeholder in stakeholders]
        self.entitlements = np.array([stakeholder.entitlement for stakeholder in stakeholders], dtype=float)
        self.min_gains = np.array([stakeholder.min_gain for stakeholder in stakeholders], dtype=float)
        sums = ["counts", "gains", "recent_counts", "recent_gains", "overstatement"]
        sums += ["total_weights", "samples", "shortfall_integrals"]
        self.state = {name: np.zeros(len(stakeholders)) for name in sums} | state
        self.state["previous_weights"] = self.entitlements.copy()
        self._negotiate()

    @property
    def gains(self) -> np.ndarray:
        """Each stakeholder's running mean gain, less what `correct_gains` found it to overstate."""
        return ratio(self.state["gains"], self.state["counts"]) - self.state["overstatement"]

    @property
    def recent_gains(self) -> np.ndarray:
        """The same over fewer updates. The weights follow these."""
        return ratio(self.state["recent_gains"], self.state["recent_counts"]) - self.state["overstatement"]

    @property
    @abstractmethod
    def agreement(self) -> np.ndarray:
        """(n, n) the running inner products of the stakeholders' directions, as they enter the game."""

    @property
    def null_players(self) -> np.ndarray:
        """(n,) whose labels look random. They keep their entitlements as their weights, and are owed no gain."""
        entitled = self.entitlements > 0
        is_null = np.zeros_like(entitled)
        if self.options.weighting_rule.needs_agreement:
            sums, samples = self.state["signal_statistics"][entitled], self.state["samples"][entitled]
            is_null[entitled] = looks_random(sums, samples, self.clear_z_score)
        return is_null

    @property
    def mean_weights(self) -> np.ndarray:
        """The mean of the weights over all updates so far."""
        total = self.state["total_weights"]
        return total / total.sum() if total.any() else self.weights

    def update(self, measurement: Measurement) -> np.ndarray:
        """Take in one update's measurement, and choose the weights for the next. Returns the weights that it had."""
        applied, negotiated, influence = self.weights, self.outcome.weights, measurement.influence
        if self.options.is_pooled and influence is not None and influence.any():
            applied = negotiated = influence / influence.sum()
        self._add("gains", measurement.gains, self.options.decay)
        self._add("recent_gains", measurement.gains, self.options.decay**_RECENT_FORGETTING)
        self._add("recent_counts", measurement.counts, self.options.decay**_RECENT_FORGETTING)
        self._add_directions(measurement)
        if measurement.signal_statistics is not None:
            self._add("signal_statistics", measurement.signal_statistics)
            self._add("samples", measurement.counts)
        self._add("total_weights", applied)
        self.state["previous_weights"] = negotiated
        integrals = self.state["shortfall_integrals"]
        self.state["shortfall_integrals"] = min_gains.integrate(integrals, self._shortfalls(), applied)
        self._negotiate()
        return applied

    def correct_gains(self, held_out: np.ndarray) -> None:
        """Shift the running gains to those measured on held-out data. NaN leaves a stakeholder's as it is."""
        self._add("overstatement", np.nan_to_num(self.gains - held_out))
        self._negotiate()

    def state_dict(self) -> State:
        return self.state

    def load_state_dict(self, state: State) -> None:
        self.state = state
        self._negotiate()

    @abstractmethod
    def _add_directions(self, measurement: Measurement) -> None:
        """Add the measurement's directions and counts to the state."""

    def _add(self, name: str, value: np.ndarray, decay: float = 1) -> None:
        self.state[name] = decay * self.state[name] + value

    def _shortfalls(self) -> np.ndarray:
        return min_gains.shortfalls(self.recent_gains, self.min_gains, self.options.gain_floor)

    def _negotiate(self) -> None:
        playing = ~self.null_players
        self.outcome = negotiate(
            self.agreement * np.outer(playing, playing),
            self.recent_gains,
            self.entitlements,
            names=self.names,
            previous_weights=self.state["previous_weights"],
            damped=self.damped,
            **self.options.negotiation_options(),
        )
        integrals = self.state["shortfall_integrals"] * ~np.isnan(self.min_gains)
        self.multipliers = min_gains.multipliers(integrals, self._shortfalls())
        self.weights = (self.outcome.weights + self.multipliers) / (1 + self.multipliers.sum())


class GradientNegotiator(Negotiator):
    """For DPO. The directions are sums of gradients, or of a fixed linear sketch of them, of length `width`.

    There are two signal statistics: a pair's gain, and how well the stakeholder's earlier labels predict its label.
    """

    clear_z_score = 5.0
    # The agreement of gradients predicts how the gains respond, which that of rewards does only roughly.
    damped = True

    def __init__(self, stakeholders: Sequence[Stakeholder], options: NegotiationOptions, width: int) -> None:
        n = len(stakeholders)
        state = empty_gradient_sums(n, width) | {"signal_statistics": np.zeros((n, 2, 2))}
        super().__init__(stakeholders, options, state)

    @property
    def agreement(self) -> np.ndarray:
        """Noise often takes a squared norm below 0, which must not cost a stakeholder its claim."""
        products = products_across_steps(self.state)
        noise = ratio(np.diag(self.state["same_step_gradients"]), self.state["counts"] ** 2)
        return products + np.diag(np.maximum(-np.diag(products), 0) + _NOISE_COUNTED_AS_SIGNAL * noise)

    def _add_directions(self, measurement: Measurement) -> None:
        self.state |= add_gradients(self.state, measurement.directions, measurement.counts, self.options.decay)


class RewardNegotiator(Negotiator):
    """For PPO and GRPO. The directions are each reply's advantages, and the agreement is their covariance.

    A stakeholder's signal statistics are its gain, and the product of its advantage with each other stakeholder's.
    """

    # Lower than in DPO, since anyone with an opponent shows a signal at once.
    clear_z_score = 4.0
    damped = False

    def __init__(self, stakeholders: Sequence[Stakeholder], options: NegotiationOptions) -> None:
        n = len(stakeholders)
        state = {"products": np.zeros((n, n)), "replies": np.zeros((n, n)), "signal_statistics": np.zeros((n, 2, n))}
        super().__init__(stakeholders, options, state)

    @property
    def agreement(self) -> np.ndarray:
        return ratio(self.state["products"], self.state["replies"])

    def _add_directions(self, measurement: Measurement) -> None:
        self._add("counts", measurement.counts, self.options.decay)
        self._add("products", measurement.directions @ measurement.directions.T, self.options.decay)
        self._add("replies", np.array(measurement.directions.shape[1]), self.options.decay)
