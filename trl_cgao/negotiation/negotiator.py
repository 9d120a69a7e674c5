"""The running means that a trainer carries from one round of negotiation to the next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from ..stakeholder import Stakeholder
from .controller import Feedback, coming, goal_multipliers, min_gain_multipliers
from .cosines import BINS, add_products, cosine_intervals
from .negotiate import negotiate
from .options import NegotiationOptions
from .random_labels import looks_random, shows_signal
from .running_mean import State, add_gradients, empty_gradient_sums, products_across_steps, ratio

# The weights follow gains that forget this many times as fast as the logged ones. A lag would make the weights swing,
# whereas the optimizer averages their noise away.
_RECENT_FORGETTING = 4
# This part of the noise in a stakeholder's mean gradient counts as a direction that no other stakeholder shares.
_NOISE_COUNTED_AS_SIGNAL = 0.3
# A reward is saturated if the best reply to a prompt is on average less than this much gain above the others.
_LEAST_HEADROOM = 0.15
# See `looks_random`.
_CLEAR_Z_SCORE = 5.0


class RawRewards(NamedTuple):
    """One rollout's rewards in their own units, with costs negated. All are (n,).

    Attributes:
        counts: The number of scores.
        sums: Their sum.
        headroom: The sum of how far each lies below the best in its group, in units of gain.
        units: The size of a unit of gain.
    """

    counts: np.ndarray
    sums: np.ndarray
    headroom: np.ndarray
    units: np.ndarray


class Measurement(NamedTuple):
    """One update's sums over each of n stakeholders' samples, from all micro-batches and processes.

    Attributes:
        counts: (n,) the number of samples.
        gains: (n,) the sum of their gains.
        squared_gains: (n,) the sum of their squared gains, or whatever else they add to the variance of the run's sum.
        directions: (n, width) gradients or advantages, whose inner products show who agrees with whom.
        signal_statistics: The `sum_statistics` that show random labels. None if the samples were trained on before.
        influence: (n,) how much each stakeholder counts in stock TRL's update, at any scale.
        shared_variances: (n,) `counts` times the variance of the error that all gains share, from a sampled baseline.
        informative_counts: (n,) how many of the samples could show a signal. By default all.
        rewards: In PPO and GRPO, the rewards behind the gains.
    """

    counts: np.ndarray
    gains: np.ndarray
    squared_gains: np.ndarray
    directions: np.ndarray
    signal_statistics: np.ndarray | None = None
    influence: np.ndarray | None = None
    shared_variances: np.ndarray | float = 0.0
    informative_counts: np.ndarray | None = None
    rewards: RawRewards | None = None


class Negotiator(ABC):
    """Keeps decayed sums of the measurements, and negotiates the weights anew after each.

    Dividing by decayed counts makes every sample count alike, however few of them one update brings.

    Attributes:
        outcome: The latest round of negotiation.
        multipliers: (n,) what is added to its weights to meet the minimum gains and the goals.
        weights: (n,) the weights for the next update.
    """

    # See `cosine_intervals`.
    hidden_noise: ClassVar[float] = 1.0

    def __init__(self, stakeholders: Sequence[Stakeholder], options: NegotiationOptions, state: State) -> None:
        self.options, self.names = options, [stakeholder.name for stakeholder in stakeholders]
        self.entitlements = np.array([stakeholder.entitlement for stakeholder in stakeholders], dtype=float)
        self.min_gains = np.array([stakeholder.min_gain for stakeholder in stakeholders], dtype=float)
        sums = ["counts", "gains", "recent_counts", "recent_gains", "variances", "overstatement", "samples"]
        sums += ["total_weights", "total_gains", "total_variances", "shared_variance", "has_changed"]
        sums += ["trends", "debts", "min_gain_debts"]
        self.state = {name: np.zeros(len(stakeholders)) for name in sums} | state
        self.state["binned_products"] = np.zeros((BINS, len(stakeholders), len(stakeholders)))
        self.state["previous_weights"] = self.entitlements.copy()
        self._negotiate()

    @property
    def gains(self) -> np.ndarray:
        """Each stakeholder's running mean gain, less what `shift_gains_to` found it to overstate."""
        return ratio(self.state["gains"], self.state["counts"]) - self.state["overstatement"]

    @property
    def recent_gains(self) -> np.ndarray:
        """The same over fewer updates. The weights follow these."""
        return ratio(self.state["recent_gains"], self.state["recent_counts"]) - self.state["overstatement"]

    @property
    def gain_errors(self) -> np.ndarray:
        """The standard errors of `gains`, from how far each update's differed. A swing thus counts as noise."""
        return ratio(np.sqrt(self.state["variances"]), self.state["counts"])

    @property
    def whole_gain_errors(self) -> np.ndarray:
        """The same, with the error of a sampled baseline, which no further update averages away."""
        return np.sqrt(self.gain_errors**2 + ratio(self.state["shared_variance"], self.state["counts"]))

    @property
    @abstractmethod
    def agreement(self) -> np.ndarray:
        """(n, n) the running inner products of the stakeholders' directions, as they enter the game."""

    @property
    def cosines(self) -> np.ndarray:
        """(n, n, 2) the cosines between the directions over the whole run, and the half-widths of their intervals."""
        return cosine_intervals(self.state["binned_products"], self.hidden_noise)

    @property
    def null_players(self) -> np.ndarray:
        """(n,) whose labels look random. They keep their entitlements as their weights, and are owed no gain."""
        entitled = self.entitlements > 0
        is_null = np.zeros_like(entitled)
        if self.options.weighting_rule.needs_agreement:
            sums, samples = self.state["signal_statistics"][entitled], self.state["samples"][entitled]
            is_null[entitled] = looks_random(sums, samples, _CLEAR_Z_SCORE, self._witnesses[entitled])
        return is_null

    @property
    def saturated(self) -> np.ndarray:
        """(n,) whom more weight could not help. They keep their entitlements as their weights too."""
        return np.zeros(len(self.names), dtype=bool)

    @property
    def _witnesses(self) -> np.ndarray:
        """(n, k) the signal statistics by which a stakeholder can show that the run is learning something."""
        return np.ones_like(self.state["signal_statistics"][:, 0], dtype=bool)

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
        self._add_gains(measurement)
        self.state["binned_products"] = add_products(self.state["binned_products"], self._add_directions(measurement))
        if measurement.signal_statistics is not None:
            self._add("signal_statistics", measurement.signal_statistics)
            informative = measurement.informative_counts
            self._add("samples", measurement.counts if informative is None else informative)
        self._add("total_weights", applied)
        # Whoever is held up by its minimum gain must not pay for being ahead, or the two controllers would fight.
        self.state |= {"previous_weights": negotiated, "debts": np.where(self.multipliers > 0, 0, self.outcome.debts)}
        self.state["min_gain_debts"] = self._next_min_gain_debts
        self._negotiate()
        return applied

    def shift_gains_to(self, measured: np.ndarray) -> None:
        """Shift the running gains to `measured` ones, from the next update on. NaN leaves a gain as it is."""
        self._add("overstatement", np.nan_to_num(self.gains - measured))

    def state_dict(self) -> State:
        return self.state

    def load_state_dict(self, state: State) -> None:
        self.state = state
        self._negotiate()

    @abstractmethod
    def _add_directions(self, measurement: Measurement) -> np.ndarray:
        """Add the measurement's directions and counts to the state. Returns this update's inner products (n, n)."""

    def _add(self, name: str, value: np.ndarray, decay: float = 1) -> None:
        self.state[name] = decay * self.state[name] + value

    def _add_gains(self, measurement: Measurement) -> None:
        recent_decay = self.options.decay**_RECENT_FORGETTING
        surprises = measurement.gains - measurement.counts * ratio(self.state["gains"], self.state["counts"])
        self._add("gains", measurement.gains, self.options.decay)
        earlier, were_measured = self.recent_gains, self.state["recent_counts"] > 0
        self._add("recent_gains", measurement.gains, recent_decay)
        self._add("recent_counts", measurement.counts, recent_decay)
        self.state["trends"] = (self.recent_gains - earlier) * were_measured
        self._add("variances", surprises**2, self.options.decay**2)
        self._add("total_gains", measurement.gains)
        self._add("total_variances", measurement.squared_gains)
        self._add("shared_variance", np.asarray(measurement.shared_variances), self.options.decay)
        # Once true, it stays so: a gain that the weights have brought back to 0 must be kept there.
        z_scores = ratio(np.abs(self.state["total_gains"]), np.sqrt(self.state["total_variances"]))
        self.state["has_changed"] = np.maximum(self.state["has_changed"], shows_signal(z_scores, len(z_scores)))

    def _negotiate(self) -> None:
        playing = ~self.null_players & ~self.saturated
        self.outcome = negotiate(
            self.agreement * np.outer(playing, playing),
            self.recent_gains,
            self.entitlements,
            names=self.names,
            previous_weights=self.state["previous_weights"],
            debts=self.state["debts"],
            gain_errors=self.gain_errors,
            gain_trends=self.state["trends"],
            follow_gains=bool(self.state["has_changed"].any()),
            **self.options.negotiation_options(),
        )
        self.multipliers, self._next_min_gain_debts = self._constraint_feedback()
        self.weights = (self.outcome.weights + self.multipliers) / (1 + self.multipliers.sum())

    def _constraint_feedback(self) -> Feedback:
        return min_gain_multipliers(
            self.recent_gains, self.gain_errors, self.min_gains, self.options.gain_floor, self.state["min_gain_debts"]
        )


class GradientNegotiator(Negotiator):
    """For DPO. The directions are sums of gradients, or of a fixed linear sketch of them, of length `width`.

    There are two signal statistics: a pair's gain, and how well the stakeholder's earlier labels predict its label.
    """

    # A gradient is multiplied by earlier ones, and then by later ones. The second half of its noise reaches all bins.
    hidden_noise = 2.0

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

    def _add_directions(self, measurement: Measurement) -> np.ndarray:
        # With the earlier gradients, since a gradient's product with itself is mostly its noise.
        products = measurement.directions @ self.state["gradients"].T
        self.state |= add_gradients(self.state, measurement.directions, measurement.counts, self.options.decay)
        return products


class RewardNegotiator(Negotiator):
    """For PPO and GRPO. The directions are each reply's advantages, and the agreement is their covariance.

    A stakeholder's signal statistics are its gain, and the product of its advantage with each other stakeholder's.
    """

    def __init__(self, stakeholders: Sequence[Stakeholder], options: NegotiationOptions) -> None:
        n = len(stakeholders)
        state = {"products": np.zeros((n, n)), "replies": np.zeros((n, n)), "signal_statistics": np.zeros((n, 2, n))}
        state |= {
            f"raw/{name}": np.zeros(n)
            for name in ("counts", "headroom", "units", "recent_counts", "recent_sums", "trends")
        }
        goals = np.array([stakeholder.goal for stakeholder in stakeholders], dtype=float)
        self._goals = np.where([stakeholder.cost for stakeholder in stakeholders], -goals, goals)
        super().__init__(stakeholders, options, state)

    @property
    def agreement(self) -> np.ndarray:
        return ratio(self.state["products"], self.state["replies"])

    @property
    def recent_rewards(self) -> np.ndarray:
        """(n,) the mean raw rewards over as few updates as `recent_gains`, with costs negated. NaN without a score."""
        return _mean(self.state["raw/recent_sums"], self.state["raw/recent_counts"])

    @property
    def recent_reward_errors(self) -> np.ndarray:
        return self.gain_errors * self.state["raw/units"] * _RECENT_FORGETTING**0.5

    @property
    def saturated(self) -> np.ndarray:
        return _mean(self.state["raw/headroom"], self.state["raw/counts"]) < _LEAST_HEADROOM

    @property
    def _witnesses(self) -> np.ndarray:
        """Only a gain. Two rewards can be correlated in a run that learns nothing."""
        return np.eye(len(self.names), dtype=bool)

    def update(self, measurement: Measurement) -> np.ndarray:
        if (raw := measurement.rewards) is not None:
            earlier = self.recent_rewards
            for name in ("counts", "headroom"):
                self._add(f"raw/{name}", getattr(raw, name), self.options.decay)
            for name in ("counts", "sums"):
                self._add(f"raw/recent_{name}", getattr(raw, name), self.options.decay**_RECENT_FORGETTING)
            self.state |= {"raw/units": raw.units, "raw/trends": np.nan_to_num(self.recent_rewards - earlier)}
        return super().update(measurement)

    def _constraint_feedback(self) -> Feedback:
        # The raw means are free of the baseline's error.
        surpluses = _mean(coming(self.recent_rewards, self.state["raw/trends"]) - self._goals, self.state["raw/units"])
        for_goals = goal_multipliers(surpluses, self.gain_errors, self.options.gain_floor, self.state["min_gain_debts"])
        return Feedback(*np.where(np.isnan(self._goals), super()._constraint_feedback(), for_goals))

    def _add_directions(self, measurement: Measurement) -> np.ndarray:
        self._add("counts", measurement.counts, self.options.decay)
        self._add("products", products := measurement.directions @ measurement.directions.T, self.options.decay)
        self._add("replies", np.array(measurement.directions.shape[1]), self.options.decay)
        return products


def _mean(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.where(count > 0, ratio(total, count), np.nan)
