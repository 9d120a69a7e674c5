"""`trl-cgao sft`"""

from dataclasses import dataclass
from statistics import fmean

from datasets import DatasetDict
from trl import SFTConfig, SFTTrainer

from ..data.rows import Row, labels_of
from ..trainers.careful import CarefulTrainer
from ..trainers.config import pick_hardware
from .data_options import DataOptions
from .display import hide_set_up_bars, show_compact_progress
from .model_options import ModelOptions
from .options import parse_options
from .output_folder import OutputFolder, settings_digest
from .seen_prompts import remember_prompts
from .training import Job


@dataclass
class SFTOptions(SFTConfig):
    def __post_init__(self) -> None:
        pick_hardware(self)
        super().__post_init__()


class _Trainer(CarefulTrainer, SFTTrainer):
    pass


OPTIONS = (DataOptions, ModelOptions, SFTOptions)


def prepare(argv: list[str]) -> Job:
    data, model, args = parse_options("sft", argv, *OPTIONS)
    hide_set_up_bars()
    if data.stakeholders is not None:
        raise ValueError("`stakeholders` has no effect on SFT, which counts every row alike.")
    splits = DatasetDict(data.load_pairs()[0]).map(_preferred_reply, remove_columns=["chosen", "rejected"])
    folder = OutputFolder(args, settings_digest(args, [data, model], splits))
    trainer = _Trainer(
        args=args, train_dataset=splits["train"], eval_dataset=splits.get("validation"), **model.trainer_arguments(args)
    )
    show_compact_progress(trainer)

    def run() -> None:
        with folder.in_use():
            if args.should_save:
                remember_prompts(splits, model.model_name_or_path, args.output_dir)
            trainer.train(folder.checkpoint)
            trainer.save_model()
        trainer.accelerator.print(f"The model is in {args.output_dir}.")
        trainer.end()

    return run


def _preferred_reply(row: Row) -> Row:
    return {"completion": row["chosen" if fmean(labels_of(row).values()) >= 0.5 else "rejected"]}
