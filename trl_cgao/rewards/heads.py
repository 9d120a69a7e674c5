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
    """The contents of `cgao_reward.json`, which `CGAORewardTrainer` saves with a model.

    Attributes:
        names: The stakeholder of each output.
        means: Each output's mean late in training.
        scales: Each output's standard deviation late in training.
        max_length: The length to which training texts were cut.
        pad_token_id: The token with which they were padded.
        knows_unfinished: Whether the model was also trained on replies without an EOS token.
        style: How its training rows were written: `plain`, `dialogue` or `chat`. Not every saved file has this.
    """

    names: list[str]
    means: list[float]
    scales: list[float]
    max_length: int | None
    pad_token_id: int
    knows_unfinished: bool
    style: str | None = None

    def save(self, folder: str | os.PathLike) -> None:
        write_record(asdict(self), Path(folder, HEADS_FILE))

    @classmethod
    def load(cls, name: str, **loading: Any) -> Heads | None:
        """The heads of the model in a folder or on the hub, or None if `CGAORewardTrainer` did not train it."""
        file = find_file(name, HEADS_FILE, **file_options(loading))
        if file is None:
            return None
        return cls(**{name: value for name, value in read_record(file).items() if name != "format_version"})
