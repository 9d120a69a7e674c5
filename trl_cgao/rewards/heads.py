"""A classifier's output layers, and what a multi-stakeholder reward model saves about them."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ..compat.models import find_file
from ..forward.loading import file_options
from ..records import read_record, write_record

# What transformers calls a classifier's output layers.
_HEAD_NAMES = {"score", "classifier", "classification_head"}
HEADS_FILE = "cgao_reward.json"


def is_in_head(name: str) -> bool:
    """Whether the weight or module of this name belongs to a classifier's output layers."""
    return bool(_HEAD_NAMES & set(name.split(".")))


def head_layers(model: nn.Module) -> list[nn.Linear]:
    """A classifier's output layers, and PEFT's trainable copies of them."""
    return [layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and is_in_head(name)]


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
    # How its training rows were written: `plain`, `dialogue` or `chat`. Not every saved file says.
    style: str | None = None

    def save(self, folder: str | os.PathLike) -> None:
        write_record(asdict(self), Path(folder, HEADS_FILE))

    @classmethod
    def load(cls, name: str, **loading: Any) -> "Heads | None":
        """The heads of the model in a folder or on the hub, or None if it is not one of ours."""
        file = find_file(name, HEADS_FILE, **file_options(loading))
        if file is None:
            return None
        return cls(**{name: value for name, value in read_record(file).items() if name != "format_version"})
