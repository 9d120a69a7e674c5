"""The state that a trainer carries from one negotiation to the next."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .negotiate import Outcome, negotiate
from .options import NegotiationOptions


class Measurement(NamedTuple):
    """One optimizer step's sums over each stakeholder's samples, from all micro-batches and processes."""

    counts: np.ndarray  # (n,)
    gains: np.ndarray  # (n,)
    gradients: np.ndarray  # (n, width), or any fixed linear sketch of them


class Negotiator:
    """Keeps running averages of gains and gradients, and renegotiates the weights after each step.

    Args:
        entitlements: w, (n,).
        width: The length of each stakeholder's gradient.
        **options: Any field of `NegotiationOptions`.
    """

    def __init__(self, entitlements: ArrayLike, width: int, **options: Any) -> None:
        self.entitlements = np.asarray(entitlements, dtype=float)
        self.options = options
        self.decay = NegotiationOptions(**options).decay
        n = len(self.entitlements)
        self.state = {
            # Decayed sums. Dividing by decayed counts makes every sample count alike, however few a step brings.
            "counts": np.zeros(n),
            "gains": np.zeros(n),
            "gradients": np.zeros((n, width)),
            # What each step's product with itself adds to the Gram matrix of those sums.
            "same_step_counts": np.zeros((n, n)),
            "same_step_gradients": np.zeros((n, n)),
            "overstatement": np.zeros(n),
            "total_weights": np.zeros(n),
            "previous_weights": self.entitlements.copy(),
        }
        self.outcome = self._negotiate()

    @property
    def gains(self) -> np.ndarray:
        """U: each stakeholder's running mean gain, less what `correct_gains` found it to overstate."""
        return _ratio(self.state["gains"], self.state["counts"]) - self.state["overstatement"]

    @property
    def agreement(self) -> np.ndarray:
        """G: the mean inner product of gradients from different steps, whose noise is independent and cancels."""
        gradients, counts = self.state["gradients"], self.state["counts"]
        all_pairs = np.outer(counts, counts)
        pairs = all_pairs - self.state["same_step_counts"]
        products = gradients @ gradients.T - self.state["same_step_gradients"]
        return _ratio(products, np.where(pairs > 1e-6 * all_pairs, pairs, 0))

    @property
    def mean_weights(self) -> np.ndarray:
        """The mean of the weights over all steps so far."""
        total = self.state["total_weights"]
        return total / total.sum() if total.any() else self.outcome.weights

    def update(self, step: Measurement) -> None:
        """Take in one step's measurement and choose the weights for the next."""
        state = self.state
        for name, value in step._asdict().items():
            state[name] = self.decay * state[name] + value
        state["same_step_counts"] = self.decay**2 * state["same_step_counts"] + np.outer(step.counts, step.counts)
        state["same_step_gradients"] = self.decay**2 * state["same_step_gradients"] + step.gradients @ step.gradients.T
        state["total_weights"] = state["total_weights"] + self.outcome.weights
        state["previous_weights"] = self.outcome.weights
        self.outcome = self._negotiate()

    def correct_gains(self, held_out: np.ndarray) -> None:
        """Shift the running gains to those measured on held-out data. NaN leaves a stakeholder's as it is."""
        self.state["overstatement"] = self.state["overstatement"] + np.nan_to_num(self.gains - held_out)
        self.outcome = self._negotiate()

    def restore(self, state: dict[str, np.ndarray], order: list[int]) -> None:
        """Continue from another negotiator's `state`, in which stakeholder i had the index `order[i]`."""
        for name in self.state:
            self.state[name] = state[name][np.ix_(order, order) if name.startswith("same_step") else order]
        self.outcome = self._negotiate()

    def _negotiate(self) -> Outcome:
        previous = self.state["previous_weights"]
        return negotiate(self.agreement, self.gains, self.entitlements, previous_weights=previous, **self.options)


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.zeros_like(total), where=count > 0)
