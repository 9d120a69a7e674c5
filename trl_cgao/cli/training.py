"""The steps that the training commands share."""

from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.utils import is_peft_model
from datasets import Dataset

from ..trainers.pairs.labels import find_stakeholders
from .data_options import DataOptions
from .display import hide_set_up_bars, print_results, show_compact_progress
from .model_options import ModelOptions
from .options import find_checkpoint, parse_options, protect_earlier_run
from .reward_options import RewardOptions

Job = Callable[[], None]


def prepare_on_pairs(command: str, argv: list[str], trainer_class: Any, model_options: type[ModelOptions]) -> Job:
    data, model, args = start(command, argv, DataOptions, model_options, trainer_class._config_class)
    listed = data.listed_stakeholders()
    splits, dropped = data.load_pairs()
    stakeholders = find_stakeholders(listed, splits["train"], splits)
    return _job(
        partial(trainer_class, args=args, stakeholders=stakeholders, **model.trainer_arguments(args)), splits, dropped
    )


def prepare_on_prompts(command: str, argv: list[str], trainer_class: Any) -> Job:
    data, model, args = start(command, argv, RewardOptions, ModelOptions, trainer_class._config_class)
    stakeholders = data.rewarded_stakeholders(args.reward_weights)
    args.reward_weights = None
    splits, dropped = data.load_prompts()
    return _job(
        partial(trainer_class, args=args, stakeholders=stakeholders, **model.trainer_arguments(args)), splits, dropped
    )


def start(command: str, argv: list[str], *kinds: type) -> tuple[Any, ...]:
    """The command's options, of which the trainer's config is the last."""
    options = parse_options(command, argv, *kinds)
    args = options[-1]
    args.resume_from_checkpoint = find_checkpoint(args.output_dir, args.resume_from_checkpoint)
    protect_earlier_run(args.output_dir, args.resume_from_checkpoint)
    hide_set_up_bars()
    return options


def train_and_test(trainer: Any, test: Dataset | None, save: bool = True) -> dict[str, float]:
    show_compact_progress(trainer)
    trainer.train(trainer.args.resume_from_checkpoint)
    if save:
        trainer.save_model()
    metrics = {} if test is None else trainer.evaluate(test, metric_key_prefix="test")
    if save:
        trainer.save_record()
    return metrics


def _job(build: Callable, splits: dict[str, Dataset], dropped: dict[str, dict[str, int]]) -> Job:
    trainer = build(train_dataset=splits["train"], eval_dataset=splits.get("validation"))
    forgets_reference = getattr(trainer.args, "precompute_ref_log_probs", False) and not is_peft_model(trainer.model)
    if forgets_reference and "test" in splits:
        raise ValueError("With full fine-tuning, `precompute_ref_log_probs` leaves no reference for the test split.")
    trainer.dropped_rows.update(dropped)

    def run() -> None:
        metrics = train_and_test(trainer, splits.get("test"))
        if trainer.is_world_process_zero():
            print_results(trainer.record(), metrics, trainer.args.output_dir)
        trainer.end()

    return run
