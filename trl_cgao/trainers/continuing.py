"""Going on from a checkpoint with all its weights, under this run's settings. What cannot apply is refused."""

from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerState

from ..checkpoints import LAST_FILE
from ..checks import InputError
from ..forward.loading import check_none_missing, load_whole
from .adapters import check_same_adapter
from .callbacks import NEW_MEASURE
from .settings import BASE_WEIGHT, DECIDE_THE_METRICS, OPTIMIZER_OPTIONS, Settings, changed_settings, option_settings


class ContinuingTrainer(Trainer):
    """A part of `CarefulTrainer`.

    Attributes:
        more_settings: Digests of what decides the result, beside the config. A caller may add its own.
        changed_settings: The names of those that differ from the checkpoint's, in a run that was resumed.
    """

    args: Any
    more_settings: Settings
    changed_settings: list[str]

    def settings(self) -> Settings:
        return option_settings(self.args) | self.more_settings

    def follow_checkpoint(self, checkpoint: str) -> None:
        """Get ready to resume from `checkpoint`. Refuses if a setting that has changed could have no effect."""
        check_same_adapter(self.model, checkpoint)
        self.changed_settings = changed = self._changes_since(checkpoint)
        if any(name.startswith(BASE_WEIGHT) for name in changed):
            raise InputError(f"{checkpoint} was trained from another model than {self.model.config.name_or_path}.")
        # An optimizer that exists already has its own rate.
        fixed = [*OPTIMIZER_OPTIONS, *["learning_rate"] * (self.optimizer is not None)]
        if refused := [name for name in changed if name in fixed]:
            raise InputError(f"`{refused[0]}` cannot change on resuming, since the optimizer goes on as it was.")
        state = TrainerState.load_from_json(Path(checkpoint, LAST_FILE))
        max_steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
        if max_steps != state.max_steps and not (changed or self.args.auto_find_batch_size):
            changed = ["max_steps"]
        if changed and self._is_over(state, max_steps):
            raise InputError(
                f"{checkpoint} has taken {state.global_step} steps and this run has none left, so the change of "
                f"{', '.join(changed)} would have no effect. Raise `max_steps` or `num_train_epochs` to train further, "
                "or start afresh in another `output_dir`."
            )

    def _changes_since(self, checkpoint: str) -> list[str]:
        return changed_settings(self.settings(), checkpoint)

    def _is_over(self, state: TrainerState, max_steps: int) -> bool:
        """Whether a resumed `state` is that of a run with nothing left to do."""
        return state.global_step >= max_steps

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if checkpoint is None:
            return start
        # How often to log, evaluate and save would be the checkpoint's.
        self.state.compute_steps(self.args, max_steps)
        if self._is_over(self.state, max_steps):
            # From a run's last checkpoint, transformers would train on.
            self._load_rng_state(checkpoint)
            return epochs, 0
        if changed := [name for name in self.changed_settings if name in DECIDE_THE_METRICS]:
            # The best so far was the best by another measure.
            self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None
            self.state.log_history.append({"step": self.state.global_step, NEW_MEASURE: changed})
        return start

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
        if checkpoint and not isinstance(scheduler, LambdaLR) and "learning_rate" in self.changed_settings:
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
