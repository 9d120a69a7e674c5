"""What the trainers that negotiate weights share."""

from typing import Any

import numpy as np

from ..game import MAX_EXACT_PLAYERS
from ..negotiation import Measurement, Negotiator
from .base import StakeholderTrainer


class NegotiatingTrainer(StakeholderTrainer):
    negotiator: Negotiator

    def record(self) -> dict[str, Any]:
        names, outcome = self.stakeholder_names, self.negotiator.outcome
        core = None
        if len(names) <= MAX_EXACT_PLAYERS:
            objectors, excess = outcome.objection or ((), 0.0)
            core = {"objectors": [names[i] for i in objectors], "excess": excess}
        return {
            "options": self.args.negotiation_options(),
            "weights": self._by_name(outcome.weights),
            "mean_weights": self._by_name(self.negotiator.mean_weights),
            "shares": self._by_name(outcome.shares),
            "gains": self._by_name(self.negotiator.gains),
            "agreement": self.negotiator.agreement.tolist(),
            "coalitions": [[names[i] for i in coalition] for coalition in outcome.coalitions],
            "core": core,
        } | super().record()

    def _renegotiate(self, measurement: Measurement) -> None:
        """Log the outcome that was just applied, and replace it."""
        applied, metrics = self.negotiator.outcome, self._metrics["train"]
        self.negotiator.update(measurement)
        by_stakeholder = {"weight": applied.weights, "shapley": applied.shares, "gain": self.negotiator.gains}
        for metric, values in by_stakeholder.items():
            for name, value in self._by_name(values).items():
                metrics[f"cgao/{metric}/{name}"].append(value)
        metrics["cgao/fairness_loss"].append(applied.fairness_loss)
        metrics["cgao/consensus_loss"].append(applied.consensus_loss)

    @staticmethod
    def _gain_metrics(gains: np.ndarray) -> dict[str, float]:
        """The mean of one stakeholder's held-out gains, and its standard error."""
        error = {"gain_error": float(gains.std(ddof=1)) / len(gains) ** 0.5} if len(gains) > 1 else {}
        return {"gain": float(gains.mean())} | error

    def _resumable_state(self) -> dict[str, np.ndarray]:
        return dict(self.negotiator.state)

    def _resume(self, state: dict[str, np.ndarray], order: list[int]) -> None:
        self.negotiator.restore(state, order)
