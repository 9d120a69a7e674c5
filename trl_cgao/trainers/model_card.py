"""TRL and PEFT write a model card to README.md. One that a person wrote or edited is left as it is."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..records import digest, write_whole

_STAMP = re.compile(r"\n<!-- trl_cgao rewrites this file only while it is unedited: (\w+) -->\n?")


@contextmanager
def model_card_in(folder: str | os.PathLike) -> Iterator[bool]:
    """Gives whether the card may be written, and marks what was written as the trainer's."""
    file = Path(folder, "README.md")
    may_write = not file.exists() or _stamped(text := file.read_text(encoding="utf-8", errors="replace")) == text
    yield may_write
    if may_write and file.exists():
        write_whole(_stamped(file.read_text(encoding="utf-8")), file)


def _stamped(card: str) -> str:
    card = _STAMP.sub("", card)
    return f"{card}\n<!-- trl_cgao rewrites this file only while it is unedited: {digest(card)[:16]} -->\n"
