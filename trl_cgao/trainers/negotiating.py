"""What every trainer that negotiates weights shares: its logs, its checkpoints and its record."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from transformers import Trainer

from ..game import MAX_EXACT_PLAYERS
from ..negotiation import Measurement, Negotiator
from ..stakeholder import Stakeholder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE = "cgao_run.json"
STATE_FILE = "cgao_state.safetensors"


class NegotiatingTrainer(Trainer):
    """A mixin that goes before one of TRL's trainers."""

    stakeholders: list[Stakeholder]
    negotiator: Negotiator

    @property
    def stakeholder_names(self) -> list[str]:
        return [stakeholder.name for stakeholder in self.stakeholders]

    def record(self) -> dict[str, Any]:
        """The run so far, as it is saved beside the model."""
        names, outcome = self.stakeholder_names, self.negotiator.outcome
        objection = outcome.objection if len(names) <= MAX_EXACT_PLAYERS else None
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "model": self.model.config.name_or_path,
            "step": self.state.global_step,
            "options": self.args.negotiation_options(),
            "entitlements": {stakeholder.name: float(stakeholder.entitlement) for stakeholder in self.stakeholders},
            "weights": self._by_name(outcome.weights),
            "mean_weights": self._by_name(self.negotiator.mean_weights),
            "shares": self._by_name(outcome.shares),
            "gains": self._by_name(self.negotiator.gains),
            "agreement": self.negotiator.agreement.tolist(),
            "coalitions": [[names[i] for i in coalition] for coalition in outcome.coalitions],
            "core_checked": len(names) <= MAX_EXACT_PLAYERS,
            "objection": objection
            and {"coalition": [names[i] for i in objection.coalition], "excess": objection.excess},
            "history": self.state.log_history,
        }

    def save_record(self, output_dir: str | None = None) -> None:
        """Write `record()` as JSON. `save_model` does so too."""
        if self.args.should_save:
            # JSON has no NaN or infinity, which the gradient norm of a skipped step can be.
            record = json.loads(json.dumps(self.record(), default=float), parse_constant=lambda _: None)
            text = json.dumps(record, indent=1, ensure_ascii=False)
            Path(output_dir or self.args.output_dir, RECORD_FILE).write_text(text + "\n", encoding="utf-8")

    def _start_negotiation(self, width: int) -> None:
        parallelism = self.accelerator.parallelism_config
        if parallelism is not None and parallelism.non_data_parallel_size > 1:
            raise ValueError("Tensor, context and sequence parallelism are not supported: each rank needs whole rows.")
        entitlements = [stakeholder.entitlement for stakeholder in self.stakeholders]
        self.negotiator = Negotiator(entitlements, width, **self.args.negotiation_options())

    def _renegotiate(self, measurement: Measurement) -> None:
        """Log the outcome that was just applied, and replace it."""
        applied, metrics = self.negotiator.outcome, self._metrics["train"]
        self.negotiator.update(measurement)
        for metric, values in {
            "weight": applied.weights,
            "shapley": applied.shares,
            "gain": self.negotiator.gains,
        }.items():
            for name, value in self._by_name(values).items():
                metrics[f"cgao/{metric}/{name}"].append(value)
        metrics["cgao/fairness_loss"].append(applied.fairness_loss)
        metrics["cgao/consensus_loss"].append(applied.consensus_loss)

    def _by_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.stakeholder_names, values.tolist(), strict=True))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        self.save_record(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            metadata = {"format_version": str(FORMAT_VERSION), "stakeholders": json.dumps(self.stakeholder_names)}
            state = {name: np.ascontiguousarray(value) for name, value in self.negotiator.state.items()}
            save_file(state, Path(output_dir, STATE_FILE), metadata)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if not (file := Path(checkpoint, STATE_FILE)).exists():
            logger.warning("%s has no %s, so the negotiation starts afresh.", checkpoint, STATE_FILE)
            return
        with safe_open(file, "numpy") as saved:
            version, names = int(saved.metadata()["format_version"]), json.loads(saved.metadata()["stakeholders"])
            if version > FORMAT_VERSION:
                raise ValueError(f"{file} has format version {version}. Upgrade trl_cgao to read it.")
            if set(names) != set(self.stakeholder_names):
                raise ValueError(f"{checkpoint} was trained for {names}, not for {self.stakeholder_names}.")
            state = {name: saved.get_tensor(name) for name in self.negotiator.state}
        if state["gradients"].shape[1] != self.negotiator.state["gradients"].shape[1]:
            raise ValueError(f"{checkpoint} was trained with another `weighting`, not {self.args.weighting!r}.")
        self.negotiator.restore(state, [names.index(name) for name in self.stakeholder_names])
