"""`trl-cgao sft` fine-tunes on the preferred reply of each pair."""

from dataclasses import dataclass
from statistics import fmean

from trl import SFTConfig

from ..data.load import as_table
from ..data.rows import TEMPLATE_COLUMNS, Row, labels_of
from ..trainers.config import StyleOption
from ..trainers.sft import SFTStageTrainer
from . import Job
from .data_options import DataOptions
from .display import show_compact_progress
from .model_options import ModelOptions
from .options import parse_options
from .output_folder import OutputFolder, settings_digest
from .process import set_up_process
from .training import build_trainer


@dataclass
class SFTOptions(StyleOption, SFTConfig):
    """TRL's `SFTConfig`, and `style`."""


def prepare(argv: list[str]) -> Job:
    data, model, args = parse_options("sft", argv, DataOptions, ModelOptions, SFTOptions)
    set_up_process(args.use_cpu)
    if data.stakeholders is not None:
        raise ValueError("`stakeholders` has no effect on SFT, which counts every row alike.")
    splits = {
        name: as_table(list(map(_with_preferred_reply, pairs)))
        for name, pairs in data.load_pairs(args.style)[0].items()
    }
    folder = OutputFolder(args, settings_digest(args, [data, model], splits))
    trainer = build_trainer(SFTStageTrainer, data, model, args, splits, folder.checkpoint)
    show_compact_progress(trainer)

    def run() -> None:
        with folder.in_use():
            trainer.train(folder.checkpoint)
            trainer.save_model()
        trainer.accelerator.print(f"The model is in {args.output_dir}.")
        trainer.accelerator.end_training()

    return run


def _with_preferred_reply(row: Row) -> Row:
    """Turn a pair into a prompt and a completion: the reply that its stakeholders prefer on average."""
    preferred = row["chosen" if fmean(labels_of(row).values()) >= 0.5 else "rejected"]
    return {name: row[name] for name in ("prompt", *TEMPLATE_COLUMNS) if name in row} | {"completion": preferred}
