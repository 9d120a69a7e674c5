"""`trl-cgao sft`"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from trl import SFTConfig, SFTTrainer

from ..data.rows import Row, labels_of
from ..trainers.config import pick_hardware
from .data_options import DataOptions
from .display import hide_set_up_bars, show_compact_progress
from .model_options import ModelOptions
from .options import parse_options, protect_earlier_run


@dataclass
class _Config(SFTConfig):
    def __post_init__(self) -> None:
        pick_hardware(self)
        super().__post_init__()


def prepare(argv: list[str]) -> Callable[[], None]:
    data, model, args = parse_options("sft", argv, DataOptions, ModelOptions, _Config)
    if data.stakeholders is not None:
        raise ValueError("`stakeholders` has no effect on SFT, which counts every row alike.")
    protect_earlier_run(args.output_dir, args.resume_from_checkpoint)
    hide_set_up_bars()
    splits = data.load()[0].map(_preferred_reply, remove_columns=["chosen", "rejected"])
    validation = splits["validation"] if len(splits["validation"]) else None
    trainer = SFTTrainer(
        args=args, train_dataset=splits["train"], eval_dataset=validation, **model.trainer_arguments(args)
    )
    return partial(_run, trainer)


def _preferred_reply(row: Row) -> Row:
    return {"completion": row["chosen" if fmean(labels_of(row).values()) >= 0.5 else "rejected"]}


def _run(trainer: SFTTrainer) -> None:
    show_compact_progress(trainer)
    trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.accelerator.print(f"The model is in {trainer.args.output_dir}.")
    trainer.end()
