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


def step_of(checkpoint: str | os.PathLike) -> int:
    """0 for a folder that is not named after its step."""
    step = Path(checkpoint).name.removeprefix("checkpoint-")
    return int(step) if step.isdigit() else 0


def last_whole_checkpoint(output_dir: str | os.PathLike) -> str | None:
    newest_first = sorted(filter(step_of, Path(output_dir).glob("checkpoint-*")), key=step_of, reverse=True)
    return next(map(str, filter(is_whole, newest_first)), None)


def find_checkpoint(output_dir: str, given: str | os.PathLike | bool | None) -> str | None:
    """The checkpoint that `resume_from_checkpoint` means: a folder, or true for the last one."""
    if str(given).lower() in ("none", "false"):
        return None
    if str(given).lower() == "true":
        given = last_whole_checkpoint(output_dir) or f"{output_dir}/checkpoint-*"
    if not is_whole(str(given)):
        raise ValueError(f"There is no whole checkpoint at {given} to resume from.")
    return str(given)
