"""What the trainers that negotiate weights share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from trl.trainer.utils import use_adapter

from ..negotiation import Measurement, Negotiator
from .base import StakeholderTrainer


class NegotiatingTrainer(StakeholderTrainer):
    negotiator: Negotiator

    def record(self) -> dict[str, Any]:
        names, outcome = self.stakeholder_names, self.negotiator.outcome
        objectors, excess = outcome.objection or ((), 0.0)
        return {
            "options": self.args.negotiation_options(),
            "weights": self._by_name(self.negotiator.weights),
            "mean_weights": self._by_name(self.negotiator.mean_weights),
            "shares": self._by_name(outcome.shares),
            "gains": self._by_name(self.negotiator.gains),
            "agreement": self.negotiator.trusted_agreement.tolist(),
            "coalitions": [[names[i] for i in coalition] for coalition in outcome.coalitions],
            "core": {"objectors": [names[i] for i in objectors], "excess": excess},
            "null_players": self._null_players,
            "min_gains": {s.name: s.min_gain for s in self.stakeholders if s.min_gain is not None},
        } | super().record()

    def as_reference(self) -> tuple[Any, AbstractContextManager]:
        """A model, and the context in which it is the reference policy."""
        if self.ref_model is not None:
            return self.ref_model, nullcontext()
        return self.model, use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)

    @property
    def _null_players(self) -> list[str]:
        return [name for name, is_null in self._by_name(self.negotiator.null_players).items() if is_null]

    def _negotiator_arguments(self) -> dict[str, Any]:
        return self.args.negotiation_options() | {
            "entitlements": [stakeholder.entitlement for stakeholder in self.stakeholders],
            "min_gains": [stakeholder.min_gain for stakeholder in self.stakeholders],
        }

    def _renegotiate(self, measurement: Measurement) -> None:
        """Log the outcome that was just applied, and replace it."""
        negotiator, metrics = self.negotiator, self._metrics["train"]
        applied, weights, multipliers = negotiator.outcome, negotiator.weights, negotiator.multipliers
        negotiator.update(measurement)
        for metric, values in {"weight": weights, "shapley": applied.shares, "gain": negotiator.gains}.items():
            for name, value in self._by_name(values).items():
                metrics[f"cgao/{metric}/{name}"].append(value)
        for stakeholder, multiplier in zip(self.stakeholders, multipliers.tolist(), strict=True):
            if stakeholder.min_gain is not None:
                metrics[f"cgao/multiplier/{stakeholder.name}"].append(multiplier)
        metrics["cgao/fairness_loss"].append(applied.fairness_loss)
        metrics["cgao/consensus_loss"].append(applied.consensus_loss)

    @staticmethod
    def _gain_metrics(gains: np.ndarray, prompts: np.ndarray) -> dict[str, float]:
        """The mean of one stakeholder's held-out gains and its standard error, clustered by prompt."""
        residuals = np.bincount(np.unique(prompts, return_inverse=True)[1], gains - gains.mean())
        metrics, size = {"gain": float(gains.mean()), "prompts": len(residuals)}, len(residuals)
        if size > 1:
            metrics["gain_error"] = float(np.linalg.norm(residuals) * (size / (size - 1)) ** 0.5 / len(gains))
        return metrics

    def _benefit(self, name: str, metrics: dict[str, float]) -> float:
        # Random labels gain 0 give or take noise, which would then decide the whole welfare.
        return self.args.gain_floor if name in self._null_players else metrics["gain"]

    def _may_stop_early(self) -> bool:
        return not self.args.early_stopping_requires_core or self.negotiator.outcome.objection is None

    def _resumable_state(self) -> dict[str, np.ndarray]:
        return super()._resumable_state() | self.negotiator.state

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        self.negotiator.reorder(order)

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        super()._resume(state)
        self.negotiator.restore(state)
