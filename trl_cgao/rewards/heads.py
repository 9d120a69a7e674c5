"""What a multi-stakeholder reward model saves beside its weights."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers.utils import cached_file

from ..records import read_record, write_record

# What transformers calls a classifier's output layers.
HEAD_NAMES = {"score", "classifier", "classification_head"}
HEADS_FILE = "cgao_reward.json"


@dataclass(frozen=True)
class Heads:
    """Whose each output is, its mean and standard deviation late in training, and how texts were cut and padded."""

    names: list[str]
    means: list[float]
    scales: list[float]
    max_length: int | None
    pad_token_id: int
    # Whether it was trained on unfinished replies too.
    knows_unfinished: bool

    def save(self, folder: str | os.PathLike) -> None:
        write_record(asdict(self), Path(folder, HEADS_FILE))

    @classmethod
    def load(cls, name: str) -> "Heads | None":
        """The heads of the model in a folder or on the hub, or None if it is not one of ours."""
        if (file := cached_file(name, HEADS_FILE, _raise_exceptions_for_missing_entries=False)) is None:
            return None
        return cls(**{name: value for name, value in read_record(file).items() if name != "format_version"})
