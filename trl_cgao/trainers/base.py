"""What all our trainers share: setting up, saving, resuming, logging the negotiation, and held-out metrics."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from peft import PeftModel
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from trl.trainer.utils import use_adapter

from ..checkpoints import find_checkpoint
from ..checks import InputError
from ..compat.trainer import TrainerHooks
from ..data.load import describe_counts
from ..data.row_format import RowFormat
from ..data.seen_prompts import SeenPrompts
from ..data.tokens import RowTokenizer, UsableRows, log_unfit
from ..forward import isolate_copies
from ..negotiation.negotiator import Measurement
from ..stakeholder import Stakeholder
from ..temporary import temporarily
from . import held_out, models, recording, resuming, saving, settings
from .callbacks import FiniteGradients, GradientNoise, optional_callbacks
from .saved_state import SavedState
from .starting_point import StartingPoint


class BaseTrainer(TrainerHooks):
    """Goes before one of TRL's trainers. A subclass supplies the loss, `set_stakeholders` and `held_out_metrics`.

    Attributes:
        stakeholders: Who the model is trained for. SFT has none, and so leaves no record.
        negotiator: A `Negotiator`, which chooses their weights, except in reward training and SFT.
        saved_state: What a checkpoint holds beyond the model and the optimizer.
        seen_prompts: What the model has seen, in this run and in those that it builds on.
        row_format: How the training rows are written for the model.
        dropped_rows: For each source or split, the number of rows that were dropped for each reason.
        cut_rows: For each split, the number of rows that were cut to fit the length limit.
        record_extras: More entries for `record`, such as `samples` of replies.
        writes_report: Whether the report is written with the record, and its alarms are logged when training ends.
        setting_digests: Digests of what decides the result, beside the config and the data. A caller may add its own.
        changed_settings: In a resumed run, the names of the settings that differ from the checkpoint's.
    """

    def __init__(self, start: StartingPoint, stakeholders: list[Stakeholder], **trl_arguments: Any) -> None:
        for own in stakeholders:
            if (option := own.constraint or (own.only_if and "only_if")) and start.args.is_pooled:
                raise ValueError(f"`weighting='pooled'` is TRL's update, which ignores the `{option}` of {own.name!r}.")
        self.stakeholders, self.row_format = stakeholders, RowFormat()
        self.negotiator: Any = None
        self.dropped_rows: dict[str, dict[str, int]] = {}
        self.cut_rows: dict[str, int] = {}
        self.record_extras: dict[str, Any] = {}
        self.held_out_batches: list[Any] = []
        self.writes_report, self.was_pushed, self.training_token_count = True, False, 0
        self.continues_adapter = isinstance(start.model, PeftModel)
        self._until_step_ends: ExitStack | None = None
        super().__init__(**start.trl_arguments(), **trl_arguments)
        self.prepare_models()
        start.name_base_revision(self.model)
        self.seen_prompts = SeenPrompts.of([start.name, self.model.config.name_or_path])
        # The model may go straight on to another trainer, without being saved.
        self.seen_prompts.update(getattr(self.model, "cgao_seen_prompts", SeenPrompts()))
        self.model.cgao_seen_prompts = self.seen_prompts
        self.setting_digests = settings.weight_settings(self)
        self.gradient_noise = GradientNoise()
        self.saved_state = SavedState({"noise/": self.gradient_noise})
        for callback in [FiniteGradients(), *(optional_callbacks(self) if stakeholders else [])]:
            self.add_callback(callback)

    # Setting up

    def prepare_models(self) -> None:
        """Settle the reference policy, the precision and the forward pass, once, before accelerate wraps the model."""
        if "precision" not in vars(self):
            models.keep_reference(self)
            self.precision = models.settle_precision(self)
            self.uses_fast_forward = bool(self.stakeholders) and models.choose_forward_pass(self)
            for model in models.models_of(self):
                isolate_copies(self.accelerator.unwrap_model(model))

    def set_stakeholders(self, stakeholders: list[Stakeholder]) -> None:
        """Build all that depends on the stakeholders' order. Resuming calls it again if a checkpoint's differs."""
        self.stakeholders = stakeholders

    def accept_rows(self, split: str, usable: UsableRows, tokenizer: RowTokenizer) -> Any:
        """Note what tokenising did to a data set, and return its usable rows."""
        rows, dropped, cut = usable
        # Each evaluation may find the same unfit rows again, which is not worth another warning.
        if (dropped, cut) != (self.dropped_rows.get(split, {}), self.cut_rows.get(split, 0)):
            log_unfit(split, dropped, cut)
        self.dropped_rows.update({split: dict(dropped)} if dropped else {})
        self.cut_rows.update({split: cut} if cut else {})
        if split == "train":
            if isinstance(rows, Dataset) and not len(rows):
                raise InputError(f"`train_dataset` has no usable row: dropped {describe_counts(dropped)}.")
            self.row_format = tokenizer.format_of(rows)
        return rows

    @property
    def stakeholder_names(self) -> list[str]:
        return [stakeholder.name for stakeholder in self.stakeholders]

    @property
    def is_sharded(self) -> bool:
        """Whether each process holds only a part of the weights."""
        uses_zero_3 = self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3
        return self.is_fsdp_enabled or uses_zero_3

    def by_name(self, values: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.stakeholder_names, values.tolist(), strict=True))

    def as_reference(self) -> tuple[Any, AbstractContextManager]:
        """A model, and the context in which it is the reference policy."""
        if self.ref_model is not None:
            return self.ref_model, nullcontext()
        return self.model, use_adapter(self.model, "ref" if "ref" in self.model.peft_config else None)

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Train as TRL's trainer does, and log the report's alarms at the end.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or `True` for the last whole one in `output_dir`.
            *args: Passed to transformers' `Trainer.train`.
            **kwargs: The same.

        Returns:
            transformers' `TrainOutput`.
        """
        self.changed_settings: list[str] = []
        if checkpoint := find_checkpoint(self.args.output_dir, resume_from_checkpoint):
            self.prepare_to_resume(checkpoint)
        with self.choosing_rows(is_resuming=bool(checkpoint)), self.around_training():
            saving.set_aside_other_runs(self, checkpoint)
            self._state_at_start = copy.deepcopy(self.saved_state.arrays()) if self.args.auto_find_batch_size else None
            self.allow_wrapping_for_ddp()
            output = super().train(checkpoint, *args, **kwargs)
        if self.stakeholders:
            recording.report_on_training(self)
        return output

    def choosing_rows(self, is_resuming: bool) -> AbstractContextManager:
        """A context in which `train_dataset` holds only the rows that are trained on."""
        return nullcontext()

    @contextmanager
    def around_training(self) -> Iterator[None]:
        """Around transformers' training, which ends by loading the best checkpoint if it is asked to."""
        self.seen_prompts.trained |= held_out.prompts_in(self.train_dataset)
        if self.args.load_best_model_at_end or self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            self.seen_prompts.validated |= held_out.prompts_in(self.eval_dataset)
        yield

    @property
    def has_honest_running_gains(self) -> bool:
        """Whether the negotiator's gains come from samples that had not been trained on."""
        return True

    def begin_training(self, checkpoint: str | None, max_steps: int) -> bool:
        """Called once `self.state` is set. Returns whether any step is left."""
        if self._state_at_start is not None:
            # `auto_find_batch_size` starts again when memory runs out, and the failed attempt must leave no trace.
            self.saved_state.restore(copy.deepcopy(self._state_at_start))
            self.discard_training_metrics()
            self.training_token_count = 0
        return checkpoint is None or resuming.continue_state(self.state, self.args, max_steps, self.changed_settings)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        with ExitStack() as stack, temporarily(self, _until_step_ends=stack):
            return self.require_finite(super().training_step(model, inputs, num_items_in_batch))

    def compute_loss_context_manager(self) -> Any:
        # Under autocast, PEFT would copy each adapter's input to float32 only to have it cast back. A rollout comes
        # before this, and may run without autocast. The backward pass comes after, and may repeat the forward pass.
        if self._until_step_ends is not None and self.uses_fast_forward and self.accelerator.native_amp:
            self._until_step_ends.enter_context(disable_input_dtype_casting(self.model))
        return super().compute_loss_context_manager()

    def require_finite(self, loss: Tensor) -> Tensor:
        if not loss.isfinite().all():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        return loss

    def count_tokens(self, attention_mask: Tensor) -> None:
        """Log TRL's `num_tokens`."""
        if self.model.training:
            self.training_token_count += int(self.accelerator.reduce(attention_mask.sum(), "sum"))
        self.add_metric("num_tokens", self.training_token_count, replace=True)

    def renegotiate(self, measurement: Measurement) -> None:
        """Log the weights that were just applied, and choose the next."""
        negotiator = self.negotiator
        applied, multipliers = negotiator.outcome, negotiator.multipliers
        weights = negotiator.update(measurement)
        for index, stakeholder in enumerate(self.stakeholders):
            own = {"weight": weights, "shapley": applied.shares, "gain": negotiator.gains}
            for metric, values in (own | ({"multiplier": multipliers} if stakeholder.constraint else {})).items():
                self.add_metric(f"cgao/{metric}/{stakeholder.name}", values[index].item())
        self.add_metric("cgao/fairness_loss", applied.fairness_loss)
        self.add_metric("cgao/consensus_loss", applied.consensus_loss)

    # Evaluating

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._last_evaluated = self.eval_dataset if named is None else named
        # With persistent workers, transformers would answer for another data set with its cached loader.
        is_own = eval_dataset is None or eval_dataset is self.eval_dataset or isinstance(eval_dataset, str)
        keeps_workers = is_own and self.args.dataloader_persistent_workers
        # Held-out figures rest on every row, whatever training does with its last batch.
        with temporarily(self.args, dataloader_drop_last=False, dataloader_persistent_workers=keeps_workers):
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        self._last_evaluated = test_dataset
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self.held_out_batches.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self.stakeholders:
            if not self.held_out_batches:
                raise ValueError("The evaluation data has no usable row.")
            summary = held_out.summarize(self.held_out_metrics(), self.stakeholders, self.negotiator)
            summary |= held_out.seen_metrics(self._last_evaluated, self.seen_prompts)
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in summary.items()})
        return output

    def held_out_metrics(self) -> list[held_out.Metrics]:
        """Each stakeholder's metrics from `held_out_batches`. They are empty for one without a label or score."""
        raise NotImplementedError

    # Saving

    def record(self) -> dict[str, Any]:
        """The run so far, as it is saved in `cgao_run.json`: its options, weights, gains and logs."""
        return recording.build_record(self)

    def save_record(self, output_dir: str | Path | None = None, *, report: bool = True) -> None:
        """Write `record()` as JSON. `save_model` does so too.

        Args:
            output_dir: The folder, by default the config's.
            report: Whether to write `cgao_report.html` beside it.
        """
        if self.args.should_save and self.stakeholders:
            recording.save_record(
                self.record(), Path(output_dir or self.args.output_dir), report and self.writes_report
            )

    @contextmanager
    def saving_model(self, folder: Path) -> Iterator[None]:
        """Around transformers' saving of the model, in the process that writes."""
        saving.set_aside_other_models(folder, self.model, self.processing_class)
        # These come before the weights, so that no saved model lacks them.
        self.seen_prompts.save(folder)
        self.row_format.save(folder)
        with saving.pickled_without_secrets(self.args), saving.protecting_model_card(folder, self.model):
            yield
        self.save_record(folder, report=not self.is_in_train)

    @contextmanager
    def saving_checkpoint(self, folder: Path) -> Iterator[None]:
        """Around transformers' saving of a checkpoint, in all processes."""
        with saving.explaining_failure(folder), saving.pickled_without_secrets(self.args):
            if self.args.should_save:
                saving.begin_checkpoint(folder)
                settings.save_settings(self.all_settings(), folder)
                if self.stakeholders:
                    self.saved_state.save(folder, self.stakeholder_names)
            yield

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            with saving.protecting_model_card(Path(self.args.output_dir), self.model) as may_write:
                if may_write:
                    super().create_model_card(*args, **kwargs)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self.was_pushed = True
        self.save_record()
        return super().push_to_hub(*args, **kwargs)

    # Resuming

    def all_settings(self) -> settings.Settings:
        """Digests of all that decides the result."""
        return settings.option_settings(self.args) | self.setting_digests | self._data_settings

    @cached_property
    def _data_settings(self) -> settings.Settings:
        """Lazy, since a run that neither saves nor resumes need not read its data again."""
        return settings.data_settings(self.train_dataset)

    def prepare_to_resume(self, checkpoint: str) -> None:
        """Take on a checkpoint's order of stakeholders, which its weights have too. Refuse what cannot be resumed."""
        if (order := self.saved_state.check(checkpoint, self.stakeholder_names)) != self.stakeholder_names:
            self.set_stakeholders([self.stakeholders[self.stakeholder_names.index(name)] for name in order])
        self.changed_settings = resuming.check_changes(self, checkpoint)
        self.seen_prompts.update(SeenPrompts.of([checkpoint]))
        with self.choosing_rows(is_resuming=True):
            resuming.check_steps_left(self, checkpoint)

    @contextmanager
    def resuming_from(self, checkpoint: str) -> Iterator[None]:
        """Around transformers' loading of the optimizer and the scheduler."""
        with resuming.keeping_learning_rate(self.lr_scheduler, checkpoint, self.changed_settings):
            yield
        self.finish_loading(checkpoint, rewards_changed=bool(settings.DECIDE_THE_REWARDS & {*self.changed_settings}))

    def finish_loading(self, checkpoint: str, rewards_changed: bool = False) -> None:
        """Load what transformers leaves out, on resuming and on going back to the best checkpoint."""
        if not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            resuming.load_renamed_weights(self.model, checkpoint)
        if self.stakeholders:
            self.saved_state.load(checkpoint, rewards_changed)
