"""What keeps any run safe from faults, SFT's included."""

import copy
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer

from ..checkpoints import LAST_FILE, find_checkpoint
from .callbacks import FiniteGradients


class CarefulTrainer(Trainer):
    """A mixin that resumes from whole checkpoints only, stops before weights are spoilt, and saves no token."""

    args: Any

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.remove_callback(FiniteGradients)
        self.add_callback(FiniteGradients)
        if checkpoint := find_checkpoint(self.args.output_dir, resume_from_checkpoint):
            self.follow_checkpoint(checkpoint)
        return super().train(checkpoint, *args, **kwargs)

    def follow_checkpoint(self, checkpoint: str) -> None:
        """Get ready to resume from `checkpoint`, or refuse it."""

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not (loss := super().training_step(*args, **kwargs)).isfinite().all():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        return loss

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        start = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if checkpoint is None or not self._is_over(max_steps):
            return start
        # From a run's last checkpoint, transformers would train on.
        self._load_rng_state(checkpoint)
        return epochs, 0

    def _is_over(self, max_steps: int) -> bool:
        """Whether the resumed state is that of a run with nothing left to do."""
        return self.state.global_step >= max_steps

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

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        # transformers saves the config beside the model, and uploads it too.
        args, self.args = self.args, copy.copy(self.args)
        self.args.hub_token = None
        if args.model_init_kwargs:
            self.args.model_init_kwargs = {key: own for key, own in args.model_init_kwargs.items() if key != "token"}
        try:
            super()._save(output_dir, state_dict)
        finally:
            self.args = args
