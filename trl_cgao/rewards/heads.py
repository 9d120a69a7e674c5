"""What a multi-stakeholder reward model saves beside its weights."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from transformers.utils import cached_file

# What transformers calls a classifier's output layers.
HEAD_NAMES = {"score", "classifier", "classification_head"}
HEADS_FILE = "cgao_reward.json"
FORMAT_VERSION = 1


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
        text = json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1, ensure_ascii=False)
        Path(folder, HEADS_FILE).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, name: str) -> "Heads | None":
        """The heads of the model in a folder or on the hub, or None if it is not one of ours."""
        if (file := cached_file(name, HEADS_FILE, _raise_exceptions_for_missing_entries=False)) is None:
            return None
        saved = json.loads(Path(file).read_text(encoding="utf-8"))
        if (version := saved.pop("format_version")) > FORMAT_VERSION:
            raise ValueError(f"{file} has format version {version}. Upgrade trl_cgao to read it.")
        return cls(**saved)
