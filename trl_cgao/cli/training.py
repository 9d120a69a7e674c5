"""The steps that the training commands share."""

import copy
from collections.abc import Callable
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset

from ..evaluation.replies import sample_beside_reference
from ..report import Result, summary
from ..stakeholder import Stakeholder
from ..trainers.dpo.trainer import CGAODPOTrainer
from ..trainers.pairs.labels import count_labels, find_stakeholders
from .data_options import DataOptions
from .display import hide_set_up_bars, print_results, show_compact_progress
from .model_options import ModelOptions
from .options import parse_options
from .output_folder import OutputFolder, settings_digest
from .reward_options import RewardOptions
from .seen_prompts import remember_prompts

Job = Callable[[], None]


def prepare_training(command: str, argv: list[str], trainer_class: Any, kinds: tuple[type, ...]) -> Job:
    training = Training(trainer_class, *parse_options(command, argv, *kinds))
    folder = OutputFolder(training.args, training.settings())
    trainer = training.trainer(training.stakeholders, training.args.output_dir, folder.checkpoint)

    def run() -> None:
        with folder.in_use():
            training.run(trainer)
        trainer.end()

    return run


class Training:
    """A recipe with its data read and checked, before any model loads."""

    def __init__(self, trainer_class: Any, data: DataOptions, model: ModelOptions, args: Any) -> None:
        self._trainer_class, self.data, self.model, self.args = trainer_class, data, model, args
        self._reference_cache: Any = None
        hide_set_up_bars()
        if isinstance(data, RewardOptions):
            self.stakeholders = data.rewarded_stakeholders(args.reward_weights)
            args.reward_weights = None
            self.splits, self._dropped = data.load_prompts()
        else:
            listed = data.listed_stakeholders()
            self.splits, self._dropped = data.load_pairs()
            self.stakeholders = find_stakeholders(listed, self.splits["train"], self.splits)

    def settings(self) -> str:
        return settings_digest(self.args, [self.data, self.model], self.splits)

    def check_all_are_tested(self, names: list[str]) -> None:
        if not isinstance(self.data, RewardOptions):
            counts = count_labels(self.splits["test"], "test", names)
            if missing := [name for name in names if not counts[name]]:
                raise ValueError(f"The stakeholder {missing[0]!r} has no row in the test split. Raise `test_fraction`.")

    def trainer(self, stakeholders: list[Stakeholder], output_dir: str, checkpoint: str | None) -> Any:
        args = copy.copy(self.args)
        args.output_dir, args.resume_from_checkpoint = output_dir, checkpoint
        trainer = self._trainer_class(
            args=args,
            stakeholders=stakeholders,
            train_dataset=self.splits["train"],
            eval_dataset=self.splits.get("validation"),
            **self.model.trainer_arguments(args),
        )
        forgets_reference = getattr(args, "precompute_ref_log_probs", False) and not is_peft_model(trainer.model)
        if forgets_reference and "test" in self.splits:
            raise ValueError(
                "With full fine-tuning, `precompute_ref_log_probs` leaves no reference for the test split."
            )
        if isinstance(trainer, CGAODPOTrainer):
            trainer.reference_cache = self._reference_cache = self._reference_cache or trainer.reference_cache
        trainer.dropped_rows.update(self._dropped)
        if checkpoint is not None:
            trainer.follow_checkpoint(checkpoint)
        return trainer

    def run(self, trainer: Any) -> None:
        if trainer.args.should_save:
            remember_prompts(self.splits, self.model.model_name_or_path, trainer.args.output_dir)
        metrics = train_and_test(trainer, self.splits.get("test"))
        if trainer.is_world_process_zero():
            print_results(record := trainer.record(), metrics, trainer.args.output_dir)
            print(*summary([Result("", record)]), sep="\n")


def train_and_test(trainer: Any, test: Dataset | None, save: bool = True) -> dict[str, float]:
    show_compact_progress(trainer)
    trainer.reports = False
    trainer.train(trainer.args.resume_from_checkpoint)
    if save:
        trainer.save_model()
    metrics = {} if test is None else trainer.evaluate(test, metric_key_prefix="test")
    if save and test is not None and isinstance(trainer, CGAODPOTrainer):
        trainer.record_extras["samples"] = sample_beside_reference(trainer, test)
    trainer.reports = True
    if save:
        trainer.save_record()
    return metrics
