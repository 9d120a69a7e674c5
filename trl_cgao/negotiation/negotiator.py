"""The state that a trainer carries from one negotiation to the next."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from . import floors
from .evidence import looks_random
from .negotiate import negotiate
from .options import NegotiationOptions
from .running_mean import State, add_gradients, empty_gradient_sums, products_across_steps, ratio

# The weights follow gains that forget this many times as fast as the logged ones. Lag would make them swing, whereas
# the optimizer averages their noise away.
_RECENT = 4
# The part of the noise in a mean gradient that counts as a pull of its own.
_DOUBT = 0.3


class Measurement(NamedTuple):
    """One update's sums over each stakeholder's samples, from all micro-batches and processes."""

    counts: np.ndarray  # (n,)
    gains: np.ndarray  # (n,)
    pulls: np.ndarray  # (n, width): vectors whose inner products show agreement
    clues: np.ndarray | None = None  # `sum_clues` of the samples, unless they were trained on before


class Negotiator(ABC):
    """Keeps decayed sums of the measurements, and renegotiates the weights after each.

    Dividing by decayed counts makes every sample count alike, however few of them one update brings.

    Args:
        entitlements: w, (n,).
        min_gains: (n,) the gains that are guaranteed, with None for none.
        **options: Any field of `NegotiationOptions`.

    Attributes:
        outcome: The latest negotiation.
        multipliers: (n,) what the floors add to its weights.
        weights: (n,) the weights for the next update.
    """

    _telling: ClassVar[float]
    _damped: ClassVar[bool] = False

    def __init__(self, entitlements: ArrayLike, min_gains: Any, state: State, **options: Any) -> None:
        self.entitlements = np.asarray(entitlements, dtype=float)
        n = len(self.entitlements)
        self.min_gains = np.broadcast_to(np.array(min_gains, dtype=float), n)
        self.options = NegotiationOptions(**options)
        vectors = (
            "counts",
            "gains",
            "overstatement",
            "total_weights",
            "samples",
            "debts",
            "recent_gains",
            "recent_counts",
        )
        self.state = {name: np.zeros(n) for name in vectors} | {"previous_weights": self.entitlements.copy()} | state
        self._negotiate()

    @property
    def gains(self) -> np.ndarray:
        """U: each stakeholder's running mean gain, less what `correct_gains` found it to overstate."""
        return ratio(self.state["gains"], self.state["counts"]) - self.state["overstatement"]

    @property
    @abstractmethod
    def agreement(self) -> np.ndarray:
        """G."""

    @property
    def null_players(self) -> np.ndarray:
        """(n,) whose labels look random. They keep their entitlements, and are owed no gain."""
        entitled = self.entitlements > 0
        null = np.zeros_like(entitled)
        if self.options.needs_agreement:
            clues, samples = self.state["clues"][entitled], self.state["samples"][entitled]
            null[entitled] = looks_random(clues, samples, self._telling)
        return null

    @property
    def mean_weights(self) -> np.ndarray:
        """The mean of the weights over all updates so far."""
        total = self.state["total_weights"]
        return total / total.sum() if total.any() else self.weights

    def update(self, measurement: Measurement) -> None:
        """Take in one update's measurement and choose the weights for the next."""
        self._add("gains", measurement.gains, self.options.decay)
        self._add_pulls(measurement)
        if measurement.clues is not None:
            self._add("clues", measurement.clues)
            self._add("samples", measurement.counts)
        self._add("recent_gains", measurement.gains, self.options.decay**_RECENT)
        self._add("recent_counts", measurement.counts, self.options.decay**_RECENT)
        self._add("total_weights", self.weights)
        self.state["debts"] = floors.add_to_debts(self.state["debts"], self._shortfalls(), self.weights)
        self.state["previous_weights"] = self.outcome.weights
        self._negotiate()

    def correct_gains(self, held_out: np.ndarray) -> None:
        """Shift the running gains to those measured on held-out data. NaN leaves a stakeholder's as it is."""
        self._add("overstatement", np.nan_to_num(self.gains - held_out))
        self._negotiate()

    def reorder(self, order: list[int]) -> None:
        """Make stakeholder `order[i]` the i-th, before `restore`."""
        self.entitlements, self.min_gains = self.entitlements[order], self.min_gains[order]

    def restore(self, state: State) -> None:
        """Continue from another negotiator's `state`."""
        if any(state[name].shape != value.shape for name, value in self.state.items()):
            raise ValueError(
                "The checkpoint was trained with another `weighting`, and cannot be resumed with this one."
            )
        self.state = {name: state[name] for name in self.state}
        self._negotiate()

    @abstractmethod
    def _add_pulls(self, measurement: Measurement) -> None:
        """Add the measurement's pulls and counts."""

    def _add(self, name: str, value: np.ndarray, decay: float = 1) -> None:
        self.state[name] = decay * self.state[name] + value

    @property
    def _recent_gains(self) -> np.ndarray:
        return ratio(self.state["recent_gains"], self.state["recent_counts"]) - self.state["overstatement"]

    @property
    def trusted_agreement(self) -> np.ndarray:
        """G as it enters the game."""
        return self.agreement

    def _shortfalls(self) -> np.ndarray:
        return floors.shortfalls(self._recent_gains, self.min_gains, self.options.gain_floor)

    def _negotiate(self) -> None:
        playing = ~self.null_players
        self.outcome = negotiate(
            self.trusted_agreement * np.outer(playing, playing),
            self._recent_gains,
            self.entitlements,
            previous_weights=self.state["previous_weights"],
            damped=self._damped,
            **self.options.negotiation_options(),
        )
        self.multipliers = floors.multipliers(self.state["debts"] * ~np.isnan(self.min_gains), self._shortfalls())
        self.weights = floors.enforce(self.outcome.weights, self.multipliers)


class GradientNegotiator(Negotiator):
    """The pulls are sums of gradients, or of any fixed linear sketch of them, of length `width`.

    There are two clues: a pair's gain, and how well the stakeholder's earlier labels predict its label.
    """

    _telling = 5.0
    # The agreement of gradients predicts how the gains respond, which that of rewards does only roughly.
    _damped = True

    def __init__(self, entitlements: ArrayLike, width: int, min_gains: Any = None, **options: Any) -> None:
        n = np.size(entitlements)
        state = empty_gradient_sums(n, width) | {"clues": np.zeros((n, 2, 2))}
        super().__init__(entitlements, min_gains, state, **options)

    @property
    def agreement(self) -> np.ndarray:
        return products_across_steps(self.state)

    @property
    def trusted_agreement(self) -> np.ndarray:
        """Noise often takes G_ii below 0, which must not cost a stakeholder its claim. It counts as independence."""
        agreement, noise = self.agreement, ratio(np.diag(self.state["same_step_gradients"]), self.state["counts"] ** 2)
        return agreement + np.diag(np.maximum(-np.diag(agreement), 0) + _DOUBT * noise)

    def _add_pulls(self, measurement: Measurement) -> None:
        self.state |= add_gradients(self.state, measurement.pulls, measurement.counts, self.options.decay)


class RewardNegotiator(Negotiator):
    """The pulls are each reply's standardised reward less its baseline, and G is their covariance.

    Stakeholder i's j-th clue is the product of its pull with j's, and its i-th is its gain.
    """

    # Lower, since anyone with an opponent shows a signal at once.
    _telling = 4.0

    def __init__(self, entitlements: ArrayLike, min_gains: Any = None, **options: Any) -> None:
        n = np.size(entitlements)
        state = {"products": np.zeros((n, n)), "replies": np.zeros((n, n)), "clues": np.zeros((n, 2, n))}
        super().__init__(entitlements, min_gains, state, **options)

    @property
    def agreement(self) -> np.ndarray:
        return ratio(self.state["products"], self.state["replies"])

    def _add_pulls(self, measurement: Measurement) -> None:
        self._add("counts", measurement.counts, self.options.decay)
        self._add("products", measurement.pulls @ measurement.pulls.T, self.options.decay)
        self._add("replies", np.array(measurement.pulls.shape[1]), self.options.decay)
