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

from ..checkpoints import LAST_FILE, find_checkpoint, other_checkpoints, set_aside
from ..checks import InputError
from ..data.row_format import RowFormat
from ..data.seen_prompts import SeenPrompts
from ..data.splits import prompt_hashes
from ..rewards.heads import HEADS_FILE
from .adapters import StartingPoint, check_adapter
from .callbacks import FiniteGradients
from .continuing import ContinuingTrainer
from .model_card import model_card_in
from .precision import settle_precision
from .settings import Settings, data_settings, save_settings, weight_settings


class CarefulTrainer(ContinuingTrainer):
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
        # The model may go straight on to another trainer.
        self.seen_prompts.update(getattr(self.model, "cgao_seen_prompts", SeenPrompts()))
        self.model.cgao_seen_prompts = self.seen_prompts
        # A checkpoint holds neither an adapter's base nor the reference.
        has_lasting_start = is_peft_model(self.model) or hasattr(self, "ref_model")
        starting_model = getattr(self, "ref_model", None) or self.model
        self.more_settings = weight_settings(starting_model) if has_lasting_start else {}
        _ = self.precision

    @cached_property
    def precision(self) -> str:
        """What `settle_precision` did. Lazy, since TRL can run the model before `__init__` returns."""
        return settle_precision(self)

    @cached_property
    def _data_settings(self) -> Settings:
        """Lazy, since a run that neither saves nor resumes need not read its data again."""
        return data_settings(self.train_dataset)

    def settings(self) -> Settings:
        return super().settings() | self._data_settings

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.remove_callback(FiniteGradients)
        self.add_callback(FiniteGradients)
        self.changed_settings = []
        if checkpoint := find_checkpoint(self.args.output_dir, resume_from_checkpoint):
            self.follow_checkpoint(checkpoint)
        base = self.model.config.name_or_path
        if Path(base).resolve() in map(Path.resolve, other_checkpoints(self.args.output_dir, checkpoint)):
            raise InputError(f"The model {base} is a checkpoint that this run would replace. Use another `output_dir`.")
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            set_aside(other_checkpoints(self.args.output_dir, checkpoint), self.args.output_dir)
        self.seen_prompts.trained |= prompts_in(self.train_dataset)
        if self.args.load_best_model_at_end or self.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            self.seen_prompts.validated |= prompts_in(self.eval_dataset)
        return super().train(checkpoint, *args, **kwargs)

    def follow_checkpoint(self, checkpoint: str) -> None:
        super().follow_checkpoint(checkpoint)
        self.seen_prompts.update(SeenPrompts.of([checkpoint]))

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if not (loss := super().training_step(*args, **kwargs)).isfinite().all():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        return loss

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
        save_settings(self.settings(), checkpoint)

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
        adapter = ["adapter_config.json", "adapter_model.safetensors"]
        is_saved = {
            **dict.fromkeys(adapter, is_peft_model(self.model)),
            **dict.fromkeys([f"ref/{name}" for name in adapter], "ref" in getattr(self.model, "peft_config", {})),
            HEADS_FILE: hasattr(self.model.config, "cgao_heads"),
            "chat_template.jinja": self.processing_class.chat_template is not None,
        }
        return [name for name, saved in is_saved.items() if not saved]


def prompts_in(data: Any) -> set[int]:
    """The hashes of the prompts in a data set, or in a mapping of them. A stream's are noted as they come."""
    if isinstance(data, dict):
        return set().union(*map(prompts_in, data.values()))
    return set(prompt_hashes(data)) if isinstance(data, Dataset) and "prompt" in data.column_names else set()
