"""`trl-cgao dpo`, `reward`, `grpo` and `ppo`, and the steps that `sft`, `demo` and `sweep` share with them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset
from transformers import Trainer, TrainingArguments

import trl_cgao

from ..data.seen_prompts import SeenPrompts, without_prompts
from ..data.splits import warn_of_too_few
from ..evaluation.replies import sample_beside_reference
from ..report import Result, summary
from ..stakeholder import Stakeholder
from ..trainers.dpo.trainer import CGAODPOTrainer
from ..trainers.held_out import prompts_in
from ..trainers.pairs.labels import count_labels, find_stakeholders
from ..trainers.settings import REWARD_FILES
from . import Job
from .data_options import DataOptions, Splits
from .display import print_results, show_compact_progress
from .model_options import ModelOptions, RewardModelOptions, default_style
from .options import parse_options
from .output_folder import OutputFolder, files_digest, settings_digest
from .process import set_up_process
from .reward_options import RewardOptions
from .terminal import print_lines

logger = logging.getLogger(__name__)

# For each command: the method as the names of its config and trainer spell it, its data options and its model options.
_METHODS = {
    "dpo": ("DPO", DataOptions, ModelOptions),
    "reward": ("Reward", DataOptions, RewardModelOptions),
    "grpo": ("GRPO", RewardOptions, ModelOptions),
    "ppo": ("PPO", RewardOptions, ModelOptions),
}


def option_classes(command: str) -> tuple[type, type, type]:
    """Return the dataclasses of a training command: its data options, its model options and its trainer's config."""
    method, data_options, model_options = _METHODS[command]
    # The package imports a class on first use, so DPO does not wait for GRPO's imports, which can include vLLM.
    return data_options, model_options, getattr(trl_cgao, f"CGAO{method}Config")


def prepare_training(command: str, argv: list[str]) -> Job:
    """Read the options and the data, check the output folder and build the trainer. The returned job trains."""
    training = Training(command, *parse_options(command, argv, *option_classes(command)))
    folder = OutputFolder(training.args, training.settings())
    trainer = training.trainer(training.stakeholders, training.args.output_dir, folder.checkpoint)

    def run() -> None:
        with folder.in_use():
            training.run(trainer)
        trainer.accelerator.end_training()

    return run


class Training:
    """A training command's options, with its data read and checked. No model loads until `trainer` is called."""

    def __init__(self, command: str, data: DataOptions, model: ModelOptions, args: TrainingArguments) -> None:
        self._trainer_class = getattr(trl_cgao, f"CGAO{_METHODS[command][0]}Trainer")
        self.data, self.model, self.args = data, model, args
        self._reference_cache: Any = None
        set_up_process(args.use_cpu)
        if isinstance(data, RewardOptions):
            self.stakeholders = data.rewarded_stakeholders(args.reward_weights)
            args.reward_weights = None
            self.splits, self._dropped = data.load_prompts(args.style)
        else:
            listed = data.listed_stakeholders()
            self.splits, self._dropped = data.load_pairs(args.style)
            self.stakeholders = find_stakeholders(listed, self.splits["train"], self.splits)
            for name in sorted(self.splits.keys() - {"train"}):
                warn_of_too_few(self.splits[name], [own.name for own in self.stakeholders], f"the {name} split")

    def settings(self) -> str:
        """Return the hash that recognises the same command later. Call it before `trainer`, which changes `args`."""
        return settings_digest(self.args, [self.data, self.model], self.splits)

    def check_all_are_tested(self, names: list[str]) -> None:
        """Refuse data in which one of these stakeholders has no pair in the test split."""
        if not isinstance(self.data, RewardOptions):
            seen = SeenPrompts.of([self.model.model_name_or_path]).all
            counts = count_labels(without_prompts(self.splits["test"], seen), "test", names)
            if missing := [name for name in names if not counts[name]]:
                raise ValueError(f"The stakeholder {missing[0]!r} has no row in the test split. Raise `test_fraction`.")

    def trainer(self, stakeholders: list[Stakeholder], output_dir: str, checkpoint: str | None) -> Trainer:
        """Load the model, and build a trainer that saves to `output_dir` and resumes from `checkpoint`, if given."""
        self.args.output_dir = output_dir
        make = partial(self._trainer_class, stakeholders=stakeholders)
        trainer = build_trainer(make, self.data, self.model, self.args, self.splits, checkpoint)
        forgets_reference = getattr(self.args, "precompute_ref_log_probs", False) and not is_peft_model(trainer.model)
        if forgets_reference and "test" in self.splits:
            raise ValueError(
                "With full fine-tuning, `precompute_ref_log_probs` leaves no reference for the test split."
            )
        if isinstance(trainer, CGAODPOTrainer):
            trainer.reference_cache = self._reference_cache = self._reference_cache or trainer.reference_cache
        trainer.dropped_rows.update(self._dropped)
        return trainer

    def run(self, trainer: Any) -> None:
        seen = trainer.seen_prompts.all | prompts_in(self.splits["train"])
        metrics = train_and_test(trainer, held_out(self.splits, "test", seen))
        if trainer.is_world_process_zero():
            print_results(record := trainer.record(), metrics, trainer.args.output_dir)
            print_lines(*summary([Result("", record)]))


def build_trainer(
    make: Callable[..., Trainer],
    data: DataOptions,
    model: ModelOptions,
    args: TrainingArguments,
    splits: Splits,
    checkpoint: str | None,
) -> Trainer:
    """Build a trainer that is ready to start, or to resume from `checkpoint`.

    `make` is a trainer class, or a partial of one. The checkpoint and the default style are written into `args`.
    """
    name = model.model_name_or_path
    args.resume_from_checkpoint = checkpoint
    if args.style is None and not data.sets_style():
        args.style = default_style(checkpoint or name, **model.loading_kwargs(args))
    trained = SeenPrompts.of([name, checkpoint or ""]).trained | prompts_in(splits["train"])
    validation = held_out(splits, "validation", trained)
    trainer = model.build_trainer(partial(make, train_dataset=splits["train"], eval_dataset=validation), args)
    # People choose between runs by their validation figures.
    trainer.seen_prompts.validated |= prompts_in(validation)
    if isinstance(data, RewardOptions):
        trainer.setting_digests[REWARD_FILES] = files_digest([data])
    if checkpoint is not None:
        trainer.prepare_to_resume(checkpoint)
    return trainer


def held_out(splits: Splits, name: str, seen: set[int]) -> Dataset | None:
    """Return the split `name` without the prompts in `seen`, or None if no row is left.

    An earlier stage or checkpoint may have split the data differently, and a source's own splits may overlap.
    """
    if name not in splits:
        return None
    unseen = without_prompts(splits[name], seen)
    if left_out := len(splits[name]) - len(unseen):
        logger.warning(
            "Left out of the %s split: %d rows whose prompts the model has seen or is trained on.", name, left_out
        )
    return unseen if len(unseen) else None


def train_and_test(trainer: Trainer, test: Dataset | None, save: bool = True) -> dict[str, float]:
    """Train, and return the metrics on `test`. With `save`, also write the model, the run's record and its report."""
    show_compact_progress(trainer)
    trainer.writes_report = False
    trainer.train(trainer.args.resume_from_checkpoint)
    if save:
        trainer.save_model()
    metrics = {} if test is None else trainer.evaluate(test, metric_key_prefix="test")
    if save and trainer.args.save_samples and test is not None and isinstance(trainer, CGAODPOTrainer):
        trainer.record_extras["samples"] = sample_beside_reference(trainer, test)
    trainer.writes_report = True
    if save:
        trainer.save_record()
    return metrics
