"""The private methods of transformers' `Trainer` that we extend. Each calls a hook of `BaseTrainer`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

from accelerate.utils import send_to_device
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments
from trl import DPOTrainer, SFTTrainer

# The name of `activation_checkpointing` in the installed transformers. It had the other before 5.23.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)


class TrainerHooks(Trainer):
    """Goes before one of TRL's trainers.

    A subclass supplies these hooks: `tokenize_dataset`, `begin_training` and `finish_loading`, and the context
    managers `saving_model`, `saving_checkpoint` and `resuming_from`.

    Attributes:
        method: The method's name in the model card and the run's record.
        tags: The model's tags on the hub.
        paper: The model card's reference, if it is not that of TRL's trainer.
        extra_columns: Columns that the collator needs, and that transformers would remove as unused.
        exact_inputs: Numbers in a batch that are for the loss, and so must not be rounded to the model's precision.
    """

    method: ClassVar[str]
    tags: ClassVar[list[str]]
    paper: ClassVar[dict[str, str] | None] = None
    extra_columns: ClassVar[tuple[str, ...]] = ()
    exact_inputs: ClassVar[tuple[str, ...]] = ()
    model_wrapped: nn.Module

    def __init__(self, **trl_arguments: Any) -> None:
        if isinstance(self, DPOTrainer) and type(self)._compute_loss is not DPOTrainer._compute_loss:
            raise TypeError("Override `compute_loss` instead of `_compute_loss`, which `CGAODPOTrainer` never calls.")
        self._name, self._tag_names = self.method, self.tags
        self._paper: dict[str, str] = self.paper or self._paper
        super().__init__(**trl_arguments)

    def add_metric(self, name: str, value: float, replace: bool = False) -> None:
        """TRL logs the mean of the values added since its last log. With `replace`, it logs the latest."""
        values = self._metrics["train" if self.model.training else "eval"][name]
        if replace:
            values.clear()
        values.append(value)

    def discard_training_metrics(self) -> None:
        self._metrics["train"].clear()

    def allow_wrapping_for_ddp(self) -> None:
        """After an evaluation, accelerate would take the model for wrapped, and each process would train on its own."""
        uses_ddp = self.accelerator.num_processes > 1 and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if uses_ddp and not any(isinstance(part, DistributedDataParallel) for part in self.model_wrapped.modules()):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        return self.tokenize_dataset(dataset, processing_class, args, dataset_name)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *self.extra_columns]))

    def _prepare_input(self, data: Any) -> Any:
        prepared = super()._prepare_input(data)
        if self.is_deepspeed_enabled and isinstance(data, dict):
            prepared |= {name: send_to_device(data[name], self.args.device) for name in self.exact_inputs & data.keys()}
        return prepared

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        # The other processes only help to gather the weights.
        with self.saving_model(Path(output_dir or self.args.output_dir)) if self.args.should_save else nullcontext():
            super()._save(output_dir, state_dict)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        with self.saving_checkpoint(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(model, trial)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # The main process is about to write the file that marks the checkpoint as whole.
        self.accelerator.wait_for_everyone()

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """Returns the epoch and the batch at which to start."""
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if self.begin_training(checkpoint, max_steps):
            return start
        # From a run's last checkpoint, transformers would take another step.
        self._load_rng_state(checkpoint)
        return epochs, 0

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self.resuming_from(checkpoint) if checkpoint else nullcontext():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.finish_loading(self.state.best_model_checkpoint)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        # `finish_loading` loads the weights that were saved under other names, so none will be missing.
        if not load_result.unexpected_keys:
            super()._issue_warnings_after_load(load_result)


class SFTHooks(TrainerHooks, SFTTrainer):
    def _prepare_dataset(  # type: ignore[override]
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL still makes the labels, and packs the rows."""
        tokens = self.tokenize_dataset(dataset, processing_class, args, dataset_name)
        return SFTTrainer._prepare_dataset(self, tokens, processing_class, args, packing, formatting_func, dataset_name)
