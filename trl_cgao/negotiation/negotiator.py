"""The state that a trainer carries from one negotiation to the next."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .negotiate import Outcome, negotiate
from .options import NegotiationOptions


class Measurement(NamedTuple):
    """One update's sums over each stakeholder's samples, from all micro-batches and processes."""

    counts: np.ndarray  # (n,)
    gains: np.ndarray  # (n,)
    pulls: np.ndarray  # (n, width): vectors whose inner products show agreement


class Negotiator(ABC):
    """Keeps decayed sums of the measurements, and renegotiates the weights after each.

    Dividing by decayed counts makes every sample count alike, however few of them one update brings.

    Args:
        entitlements: w, (n,).
        **options: Any field of `NegotiationOptions`.
    """

    _matrices: ClassVar[tuple[str, ...]]

    def __init__(self, entitlements: ArrayLike, **options: Any) -> None:
        self.entitlements = np.asarray(entitlements, dtype=float)
        self.options = options
        self.decay = NegotiationOptions(**options).decay
        n = len(self.entitlements)
        self.state = {name: np.zeros(n) for name in ("counts", "gains", "overstatement", "total_weights")}
        self.state |= {name: np.zeros((n, n)) for name in self._matrices}
        self.state["previous_weights"] = self.entitlements.copy()
        self.outcome = negotiate(np.zeros((n, n)), self.gains, self.entitlements, **options)

    @property
    def gains(self) -> np.ndarray:
        """U: each stakeholder's running mean gain, less what `correct_gains` found it to overstate."""
        return _ratio(self.state["gains"], self.state["counts"]) - self.state["overstatement"]

    @property
    @abstractmethod
    def agreement(self) -> np.ndarray:
        """G."""

    @property
    def mean_weights(self) -> np.ndarray:
        """The mean of the weights over all updates so far."""
        total = self.state["total_weights"]
        return total / total.sum() if total.any() else self.outcome.weights

    def update(self, measurement: Measurement) -> None:
        """Take in one update's measurement and choose the weights for the next."""
        self._add("counts", measurement.counts, self.decay)
        self._add("gains", measurement.gains, self.decay)
        self._add_pulls(measurement)
        self._add("total_weights", self.outcome.weights, 1)
        self.state["previous_weights"] = self.outcome.weights
        self.outcome = self._negotiate()

    def correct_gains(self, held_out: np.ndarray) -> None:
        """Shift the running gains to those measured on held-out data. NaN leaves a stakeholder's as it is."""
        self._add("overstatement", np.nan_to_num(self.gains - held_out), 1)
        self.outcome = self._negotiate()

    def restore(self, state: dict[str, np.ndarray], order: list[int]) -> None:
        """Continue from another negotiator's `state`, in which stakeholder i had the index `order[i]`."""
        if any(state[name].shape != value.shape for name, value in self.state.items()):
            raise ValueError(
                "The checkpoint was trained with another `weighting`, and cannot be resumed with this one."
            )
        for name in self.state:
            self.state[name] = state[name][np.ix_(order, order) if name in self._matrices else order]
        self.outcome = self._negotiate()

    @abstractmethod
    def _add_pulls(self, measurement: Measurement) -> None: ...

    def _add(self, name: str, value: np.ndarray, decay: float) -> None:
        self.state[name] = decay * self.state[name] + value

    def _negotiate(self) -> Outcome:
        previous = self.state["previous_weights"]
        return negotiate(self.agreement, self.gains, self.entitlements, previous_weights=previous, **self.options)


class GradientNegotiator(Negotiator):
    """The pulls are sums of gradients, or of any fixed linear sketch of them, of length `width`.

    G is the mean inner product of gradients from different steps, whose noise is independent and cancels.
    """

    _matrices = ("same_step_counts", "same_step_gradients")

    def __init__(self, entitlements: ArrayLike, width: int, **options: Any) -> None:
        super().__init__(entitlements, **options)
        self.state["gradients"] = np.zeros((len(self.entitlements), width))

    @property
    def agreement(self) -> np.ndarray:
        gradients, counts = self.state["gradients"], self.state["counts"]
        all_pairs = np.outer(counts, counts)
        pairs = all_pairs - self.state["same_step_counts"]
        products = gradients @ gradients.T - self.state["same_step_gradients"]
        return _ratio(products, np.where(pairs > 1e-6 * all_pairs, pairs, 0))

    def _add_pulls(self, measurement: Measurement) -> None:
        self._add("gradients", measurement.pulls, self.decay)
        self._add("same_step_counts", np.outer(measurement.counts, measurement.counts), self.decay**2)
        self._add("same_step_gradients", measurement.pulls @ measurement.pulls.T, self.decay**2)


class RewardNegotiator(Negotiator):
    """The pulls are each reply's standardised reward less its baseline, and G is their covariance."""

    _matrices = ("products", "replies")

    @property
    def agreement(self) -> np.ndarray:
        return _ratio(self.state["products"], self.state["replies"])

    def _add_pulls(self, measurement: Measurement) -> None:
        self._add("products", measurement.pulls @ measurement.pulls.T, self.decay)
        self._add("replies", np.array(measurement.pulls.shape[1]), self.decay)


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.zeros_like(total), where=count > 0)
