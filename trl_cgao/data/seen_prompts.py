"""Hashes of the prompts that a model has seen, so that none of them is reported as held out."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from datasets import Dataset

from ..checkpoints import step_of
from ..records import read_record, write_record
from .splits import prompt_hashes

# Trainers upload no file of `output_dir` whose name starts with an underscore.
PROMPTS_FILE = "_cgao_prompts.json"


@dataclass
class SeenPrompts:
    """What all the stages of a model's training have seen.

    Attributes:
        trained: The prompts that it was trained on.
        validated: The prompts of its validation data, which may have influenced its training.
    """

    trained: set[int] = field(default_factory=set)
    validated: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, models: Iterable[str | os.PathLike]) -> SeenPrompts:
        """The prompts that any of these saved models or checkpoints has seen.

        Nothing is known about a model that `trl_cgao` did not train.
        """
        seen = cls()
        for file in filter(None, map(prompts_file_of, filter(None, models))):
            record = read_record(file)
            every, trained = (set(map(int, record.get(key, "").split())) for key in ("hashes", "trained"))
            seen.update(cls(trained, every - trained))
        return seen

    @property
    def all(self) -> set[int]:
        return self.trained | self.validated

    def update(self, other: SeenPrompts) -> None:
        self.trained |= other.trained
        self.validated |= other.validated

    def save(self, folder: str | os.PathLike) -> None:
        lists = {"hashes": self.all, "trained": self.trained}
        write_record({key: " ".join(map(str, sorted(own))) for key, own in lists.items()}, Path(folder, PROMPTS_FILE))


def prompts_file_of(model: str | os.PathLike) -> Path | None:
    """The file with a model's prompt hashes, if it has one. A checkpoint's may be in the folder of its run."""
    folders = [Path(model), Path(model).parent] if step_of(model) else [Path(model)]
    return next((file for folder in folders if (file := folder / PROMPTS_FILE).is_file()), None)


def without_prompts(dataset: Dataset, hashes: set[int]) -> Dataset:
    if not hashes:
        return dataset
    return dataset.select([row for row, key in enumerate(prompt_hashes(dataset)) if key not in hashes])
