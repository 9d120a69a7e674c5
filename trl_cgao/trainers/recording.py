"""The record and the report that a trainer leaves beside its model."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..checkpoints import holds_model
from ..records import FORMAT_VERSION, REPORT_FILE, RUN_FILE, write_record
from ..report import Result, findings, write_page

logger = logging.getLogger(__name__)


class RecordingTrainer(Trainer):
    """A part of `StakeholderTrainer`.

    Attributes:
        reports: Whether the report is written with the record, and its alarms are logged when training ends.
    """

    reports = True
    _pushed = False

    @cached_property
    def dropped_rows(self) -> dict[str, dict[str, int]]:
        """For each source or split, the number of rows dropped for each reason."""
        return {}

    @cached_property
    def cut_rows(self) -> dict[str, int]:
        """For each split, the number of rows that were cut to fit the length limit."""
        return {}

    @cached_property
    def record_extras(self) -> dict[str, Any]:
        """More for the record, such as `samples` of replies."""
        return {}

    def record(self) -> dict[str, Any]:
        """The run so far, as it is saved beside the model."""
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "model": self.model.config.name_or_path,
            "model_revision": (self.args.model_init_kwargs or {}).get("revision"),
            "step": self.state.global_step,
            "max_steps": self.state.max_steps,
            "best_step": self.state.best_global_step if self.args.load_best_model_at_end else None,
            "entitlements": {stakeholder.name: float(stakeholder.entitlement) for stakeholder in self.stakeholders},
            "dropped_rows": self.dropped_rows,
            "cut_rows": self.cut_rows,
            # DeepSpeed shows its gradients to no callback.
            **({} if self.is_deepspeed_enabled else {"gradient_noise": self._gradient_noise.noise_to_signal}),
            **self.record_extras,
            # Samples hold prompts from the user's data, which must not follow the model to the hub.
            **({"samples": []} if self.args.push_to_hub or self._pushed else {}),
            "history": self.state.log_history,
        }

    def save_record(self, output_dir: str | None = None, *, report: bool = True) -> None:
        """Write `record()` as JSON, and the report. `save_model` does so too, and the end of training."""
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        record = write_record(self.record(), folder / RUN_FILE)
        if report and self.reports:
            write_page([Result(folder.resolve().name, record)], folder / REPORT_FILE)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        try:
            self._report_on_training()
        except Exception:
            # The caller has yet to save the model.
            logger.exception("Training is done, but its report failed.")
        return output

    def _report_on_training(self) -> None:
        folder = self.args.output_dir
        # The record beside a model describes that model, until `save_model` replaces both.
        if self.args.save_strategy != "no" and not holds_model(folder):
            self.save_record()
        if holds_model(folder) and self.reports and self.is_world_process_zero():
            logger.warning("%s holds an earlier model and its report until you call `save_model()`.", folder)
        if self.is_world_process_zero() and self.reports:
            for finding in findings(Result("", self.record())):
                if finding.is_alarming:
                    logger.warning("%s %s", finding.text, finding.remedy)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._pushed = True
        self.save_record()
        return super().push_to_hub(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        self.save_record(output_dir, report=not self.is_in_train)
