"""`trl-cgao dpo`"""

from collections.abc import Callable
from functools import partial

from datasets import Dataset

from ..trainers import CGAODPOConfig, CGAODPOTrainer
from ..trainers.pairs.labels import find_stakeholders
from .data_options import DataOptions
from .display import gain_text, hide_set_up_bars, print_table, show_compact_progress
from .model_options import ModelOptions
from .options import parse_options, protect_earlier_run


def prepare(argv: list[str]) -> Callable[[], None]:
    data, model, args = parse_options("dpo", argv, DataOptions, ModelOptions, CGAODPOConfig)
    protect_earlier_run(args.output_dir, args.resume_from_checkpoint)
    hide_set_up_bars()
    listed = data.listed_stakeholders()
    splits, dropped = data.load()
    held_out = {name: splits[name] for name in ("validation", "test") if len(splits[name])}
    stakeholders = find_stakeholders(listed, splits["train"], held_out)
    trainer = CGAODPOTrainer(
        args=args,
        train_dataset=splits["train"],
        eval_dataset=held_out.get("validation"),
        stakeholders=stakeholders,
        **model.trainer_arguments(args),
    )
    trainer.dropped_rows |= dropped
    return partial(_run, trainer, held_out.get("test"))


def train_and_test(trainer: CGAODPOTrainer, test: Dataset | None, save: bool = True) -> dict[str, float]:
    show_compact_progress(trainer)
    trainer.train(trainer.args.resume_from_checkpoint)
    if save:
        trainer.save_model()
    metrics = {} if test is None else trainer.evaluate(test, metric_key_prefix="test")
    if save:
        trainer.save_record()
    return metrics


def _run(trainer: CGAODPOTrainer, test: Dataset | None) -> None:
    metrics = train_and_test(trainer, test)
    if trainer.is_world_process_zero():
        rows = []
        for stakeholder, weight in zip(trainer.stakeholders, trainer.negotiator.mean_weights, strict=True):
            name = stakeholder.name
            accuracy, pairs = metrics.get(f"test_cgao/accuracy/{name}"), metrics.get(f"test_cgao/pairs/{name}", 0)
            figures = [gain_text(metrics, name), "" if accuracy is None else f"{accuracy:.1%}", f"{pairs}"]
            rows.append([name, f"{stakeholder.entitlement:g}", f"{weight:.2f}", *figures])
        print_table(
            ["stakeholder", "entitlement", "mean weight", "held-out gain", "accuracy", "pairs"],
            rows,
            f"Gains are on the test split, ± one standard error. The model is in {trainer.args.output_dir}.",
        )
    trainer.end()
