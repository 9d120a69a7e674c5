"""The record and the report that a trainer leaves beside its model."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checkpoints import holds_model
from ..negotiation.negotiator import Negotiator, RewardNegotiator
from ..records import FORMAT_VERSION, REPORT_FILE, RUN_FILE, Record, write_record
from ..report import Result, findings, write_page
from ..report.verdict import has_loser, verdict

if TYPE_CHECKING:
    from .base import BaseTrainer

logger = logging.getLogger(__name__)


def build_record(trainer: BaseTrainer) -> Record:
    args, state = trainer.args, trainer.state
    return {
        "format_version": FORMAT_VERSION,
        "method": trainer.method,
        "model": trainer.model.config.name_or_path,
        "model_revision": (args.model_init_kwargs or {}).get("revision"),
        "step": state.global_step,
        "max_steps": state.max_steps,
        "best_step": state.best_global_step if args.load_best_model_at_end else None,
        "entitlements": {stakeholder.name: float(stakeholder.entitlement) for stakeholder in trainer.stakeholders},
        **(_negotiation(trainer) if trainer.negotiator else {}),
        "dropped_rows": trainer.dropped_rows,
        "cut_rows": trainer.cut_rows,
        # DeepSpeed shows its gradients to no callback.
        **({} if trainer.is_deepspeed_enabled else {"gradient_noise": trainer.gradient_noise.noise_to_signal}),
        **({"coarse_rounding": True} if trainer.precision == "coarse" else {}),
        **trainer.record_extras,
        # Samples hold prompts from the user's data, which must not follow the model to the hub.
        **({"samples": []} if args.push_to_hub or trainer.was_pushed else {}),
        "history": state.log_history,
    }


def _negotiation(trainer: BaseTrainer) -> Record:
    names, negotiator, outcome = trainer.stakeholder_names, trainer.negotiator, trainer.negotiator.outcome
    objectors, excess = outcome.objection or ((), 0.0)
    return {
        "options": trainer.args.negotiation_options() | {"weighting": trainer.args.weighting_name},
        "weights": trainer.by_name(negotiator.weights),
        "mean_weights": trainer.by_name(negotiator.mean_weights),
        "shares": trainer.by_name(outcome.shares),
        "gains": trainer.by_name(negotiator.gains),
        **({"running_errors": running_errors(negotiator)} if trainer.has_honest_running_gains else {}),
        "cosines": negotiator.cosines.tolist(),
        "agreement": negotiator.agreement.tolist(),
        "coalitions": [[names[i] for i in coalition] for coalition in outcome.coalitions],
        "core": {"objectors": [names[i] for i in objectors], "excess": excess},
        "null_players": [name for name, is_null in trainer.by_name(negotiator.null_players).items() if is_null],
        "min_gains": {s.name: s.min_gain for s in trainer.stakeholders if s.min_gain is not None},
        **(_raw_rewards(trainer) if isinstance(negotiator, RewardNegotiator) else {}),
    }


def _raw_rewards(trainer: Any) -> Record:
    negotiator, signs = trainer.negotiator, trainer.reward_signs
    # A scheduled reward's baseline is in other units than its latest scores.
    before = np.where(trainer.scorer.is_scheduled, np.nan, signs * trainer.meter.reference.known_centres)
    columns = {"before": before, "after": signs * negotiator.recent_rewards, "error": negotiator.recent_reward_errors}
    return {
        "rewards": {
            name: {key: float(own[index]) for key, own in columns.items() if not np.isnan(own[index])}
            for index, name in enumerate(trainer.stakeholder_names)
        },
        "goals": {s.name: {s.constraint: s.goal} for s in trainer.stakeholders if s.goal is not None},
        "conditions": {s.name: s.only_if for s in trainer.stakeholders if s.only_if},
        "saturated": [name for name, is_saturated in trainer.by_name(negotiator.saturated).items() if is_saturated],
    }


def running_errors(negotiator: Negotiator) -> Record:
    """Each running gain's standard error, and the number of updates that it rests on."""
    steps = np.arange(int(negotiator.state["total_weights"].sum() + 0.5))
    parts = negotiator.options.decay**steps
    updates = float(parts.sum() ** 2 / (parts @ parts)) if len(parts) else 0
    errors = negotiator.whole_gain_errors
    return {name: [error, updates] for name, error in zip(negotiator.names, errors.tolist(), strict=True) if error}


def save_record(record: Record, folder: Path, with_report: bool) -> None:
    saved = write_record(record, folder / RUN_FILE)
    if with_report:
        write_page([Result(folder.resolve().name, saved)], folder / REPORT_FILE)


def report_on_training(trainer: BaseTrainer) -> None:
    """Save the record, and log the report's alarms. A failure is only logged, since the model is not yet saved."""
    folder = trainer.args.output_dir
    try:
        # The record beside a model describes that model, until `save_model` replaces both.
        if trainer.args.save_strategy != "no" and not holds_model(folder):
            trainer.save_record()
        if trainer.writes_report and trainer.is_world_process_zero():
            if holds_model(folder):
                logger.warning("%s holds an earlier model and its report until you call `save_model()`.", folder)
            result = Result("", trainer.record())
            if has_loser(result):
                logger.warning("%s", verdict(result))
            for finding in findings(result):
                if finding.is_alarming:
                    logger.warning("%s %s", finding.text, finding.remedy)
    except Exception:
        logger.exception("Training is done, but its report failed.")
