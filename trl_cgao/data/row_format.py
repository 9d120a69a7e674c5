"""How rows were written for a model in training. It is saved with the model, so that later steps write them alike."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..compat.models import find_file
from ..records import RUN_FILE, read_record, write_record
from .seen_prompts import prompts_file_of

_FILE = "cgao_row_format.json"


@dataclass(frozen=True)
class RowFormat:
    """The contents of `cgao_row_format.json`.

    Attributes:
        style: `plain`, `dialogue` or `chat`.
        chat_template_kwargs: The options that the trainer gave the chat template.
    """

    style: str = "plain"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: str | os.PathLike) -> None:
        write_record(asdict(self), Path(folder, _FILE))

    @classmethod
    def of(cls, name: str) -> RowFormat | None:
        """The format of the model in a folder or on the hub, or None if `trl_cgao` did not train that model."""
        if file := find_file(name, _FILE):
            record = read_record(file)
            return cls(record["style"], record["chat_template_kwargs"])
        # A `trl_cgao` run that saved no format used its rows as they were.
        return cls() if Path(name, RUN_FILE).exists() or prompts_file_of(name) else None
