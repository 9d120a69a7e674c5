"""What keeps any run safe from faults, and apart from other runs, SFT's included."""

import copy
import shutil
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from accelerate.utils import is_peft_model
from datasets import Dataset
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerState

from ..checkpoints import LAST_FILE, find_checkpoint, set_aside, set_other_checkpoints_aside
from ..checks import InputError
from ..data.row_format import RowFormat
from ..data.seen_prompts import SeenPrompts
from ..data.splits import prompt_hashes
from ..forward.loading import check_none_missing, load_whole
from ..rewards.heads import HEADS_FILE
from .adapters import StartingPoint, check_adapter, check_same_adapter
from .callbacks import FiniteGradients
from .model_card import model_card_in
from .precision import settle_precision
from .settings import OPTIMIZER_OPTIONS, Settings, changed_settings, save_settings, settings_of


class CarefulTrainer(Trainer):
    """A mixin that resumes from whole checkpoints only, stops before weights are spoilt, and saves no token.

    Attributes:
        seen_prompts: What the model has seen, in this run and in those that it builds on. It is saved with the model.
        row_format: How the training rows are written for the model. It is saved too.
    """

    args: Any
    seen_prompts: SeenPrompts
    row_format = RowFormat()

    def _start_from(self, start: StartingPoint, is_own_reference: bool = False) -> None:
        """To be called after TRL's `__init__`."""
        check_adapter(self.model, is_own_reference)
        # Or the adapter would be loaded onto the base model's latest revision.
        if revision := (start.args.model_init_kwargs or {}).get("revision"):
            for adapter in getattr(self.model, "peft_config", {}).values():
                adapter.revision = revision
        self.seen_prompts = SeenPrompts.of([start.name or "", self.model.config.name_or_path])
        _ = self.precision

    @cached_property
    def precision(self) -> str:
        """What `settle_precision` did. Lazy, since TRL can run the model before `__init__` returns."""
        return settle_precision(self)

    @cached_property
    def settings(self) -> Settings:
        """Digests of what decides the result. A caller may add its own."""
        return settings_of(self.args, self.train_dataset)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.remove_callback(FiniteGradients)
        self.add_callback(FiniteGradients)
        if checkpoint := find_checkpoint(self.args.output_dir, resume_from_checkpoint):
            self.follow_checkpoint(checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            set_other_checkpoints_aside(self.args.output_dir, checkpoint)
        self.seen_prompts.trained |= prompts_in(self.train_dataset)
        if self.args.load_best_model_at_end or self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            self.seen_prompts.validated |= prompts_in(self.eval_dataset)
        return super().train(checkpoint, *args, **kwargs)

    def follow_checkpoint(self, checkpoint: str) -> None:
        """Get ready to resume from `checkpoint`. Refuses if a setting that has changed could have no effect."""
        check_same_adapter(self.model, checkpoint)
        self.seen_prompts.update(SeenPrompts.of([checkpoint]))
        changed, state = self._changes_since(checkpoint), TrainerState.load_from_json(Path(checkpoint, LAST_FILE))
        if fixed := [name for name in changed if name in OPTIMIZER_OPTIONS]:
            raise InputError(f"`{fixed[0]}` cannot change on resuming: {checkpoint} holds the optimizer as it was.")
        max_steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
        if not changed and max_steps != state.max_steps and not self.args.auto_find_batch_size:
            changed = ["max_steps"]
        if changed and self._is_over(state, max_steps):
            raise InputError(
                f"{checkpoint} has taken {state.global_step} steps and this run has none left, so the change of "
                f"{', '.join(changed)} would have no effect. Raise `max_steps` or `num_train_epochs` to train further, "
                "or start afresh in another `output_dir`."
            )

    def _changes_since(self, checkpoint: str) -> list[str]:
        return changed_settings(self.settings, checkpoint)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not (loss := super().training_step(*args, **kwargs)).isfinite().all():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        return loss

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        # How often to log, evaluate and save would be the checkpoint's.
        self.state.compute_steps(self.args, max_steps)
        if checkpoint is None or not self._is_over(self.state, max_steps):
            return start
        # From a run's last checkpoint, transformers would train on.
        self._load_rng_state(checkpoint)
        return epochs, 0

    def _is_over(self, state: TrainerState, max_steps: int) -> bool:
        """Whether a resumed `state` is that of a run with nothing left to do."""
        return state.global_step >= max_steps

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._checkpoint_in_hand = resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._checkpoint_in_hand = self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Some models, such as Pythia and Mixtral, are saved under names that only `from_pretrained` reads back."""
        if not load_result.unexpected_keys:
            super()._issue_warnings_after_load(load_result)
            return
        saved, missing = load_whole(self._checkpoint_in_hand, type(self.model), dtype="float32")
        check_none_missing(self._checkpoint_in_hand, type(self.model).__name__, missing)
        self.model.load_state_dict(saved.state_dict())

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """transformers would go on at the checkpoint's learning rate, whatever this run's is."""
        scheduler = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        if checkpoint and not isinstance(scheduler, LambdaLR) and "learning_rate" in self._changes_since(checkpoint):
            raise InputError(f"With this kind of scheduler, `learning_rate` must stay as it was in {checkpoint}.")
        rates = list(getattr(scheduler, "base_lrs", ()))
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and isinstance(scheduler, LambdaLR):
            scheduler.base_lrs = rates
            for group, rate, schedule in zip(
                scheduler.optimizer.param_groups, rates, scheduler.lr_lambdas, strict=True
            ):
                group["initial_lr"], group["lr"] = rate, rate * schedule(scheduler.last_epoch)
            scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # The main process is about to mark the checkpoint as whole.
        self.accelerator.wait_for_everyone()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        try:
            if self.args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                # Or one that is being written over would look whole all along.
                (folder / LAST_FILE).unlink(missing_ok=True)
                self._save_own_state(folder)
            super()._save_checkpoint(model, trial)
        except Exception as error:
            # For a full disk, torch reports only an "unexpected pos".
            free = shutil.disk_usage(folder.parent).free
            error.add_note(f"{folder} was not saved. Its disk has {free:,} bytes free.")
            raise

    def _save_own_state(self, checkpoint: Path) -> None:
        """Add whatever else a checkpoint needs."""
        save_settings(self.settings, checkpoint)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            with model_card_in(self.args.output_dir) as may_write:
                if may_write:
                    super().create_model_card(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if not self.args.should_save:
            # The other processes only help to gather the weights.
            super()._save(output_dir, state_dict)
            return
        folder = Path(output_dir or self.args.output_dir)
        set_aside(filter(Path.exists, (folder / name for name in self._files_of_another_model())), folder)
        # Before the weights, so that no model lacks it.
        self.seen_prompts.save(folder)
        self.row_format.save(folder)
        # transformers saves the config beside the model, and uploads it too.
        args, self.args = self.args, copy.copy(self.args)
        self.args.hub_token = None
        if args.model_init_kwargs:
            self.args.model_init_kwargs = {key: own for key, own in args.model_init_kwargs.items() if key != "token"}
        try:
            with model_card_in(folder) as may_write:
                keep_card = patch.object(self.model, "create_or_update_model_card", create=True)
                with nullcontext() if may_write else keep_card:
                    super()._save(output_dir, state_dict)
        finally:
            self.args = args

    def _files_of_another_model(self) -> list[str]:
        """Those that saving does not write over, and that would pass for a part of this model when it is loaded."""
        names = [] if is_peft_model(self.model) else ["adapter_config.json", "adapter_model.safetensors"]
        names += (
            []
            if "ref" in getattr(self.model, "peft_config", {})
            else ["ref/adapter_config.json", "ref/adapter_model.safetensors"]
        )
        return names + ([] if hasattr(self.model.config, "cgao_heads") else [HEADS_FILE])


def prompts_in(data: Any) -> set[int]:
    """The hashes of the prompts in a data set, or in a mapping of them. A stream's are noted as they come."""
    if isinstance(data, dict):
        return set().union(*map(prompts_in, data.values()))
    return set(prompt_hashes(data)) if isinstance(data, Dataset) and "prompt" in data.column_names else set()
