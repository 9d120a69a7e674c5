"""Telling whole checkpoints from those that were cut short."""

import json
import os
from pathlib import Path

# transformers writes this file last.
LAST_FILE = "trainer_state.json"


def is_whole(checkpoint: str | os.PathLike) -> bool:
    try:
        json.loads(Path(checkpoint, LAST_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def last_whole_checkpoint(output_dir: str | os.PathLike) -> str | None:
    folders = Path(output_dir).glob("checkpoint-*")
    steps = {int(step): folder for folder in folders if (step := folder.name.removeprefix("checkpoint-")).isdigit()}
    return next((str(steps[step]) for step in sorted(steps, reverse=True) if is_whole(steps[step])), None)


def find_checkpoint(output_dir: str, given: str | os.PathLike | bool | None) -> str | None:
    """The checkpoint that `resume_from_checkpoint` means: a folder, or true for the last one."""
    if str(given).lower() in ("none", "false"):
        return None
    if str(given).lower() == "true":
        given = last_whole_checkpoint(output_dir) or f"{output_dir}/checkpoint-*"
    if not is_whole(str(given)):
        raise ValueError(f"There is no whole checkpoint at {given} to resume from.")
    return str(given)
