"""Finds the checkpoints that a run can resume from, and moves other runs' files out of its way."""

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import mkdtemp

logger = logging.getLogger(__name__)

# transformers writes this file last.
LAST_FILE = "trainer_state.json"


def is_whole(checkpoint: str | os.PathLike) -> bool:
    """Return whether the checkpoint was saved completely, and not cut short by a crash or a full disk."""
    try:
        json.loads(Path(checkpoint, LAST_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return False
    return True


def step_of(checkpoint: str | os.PathLike) -> int:
    """Return the N of a folder named `checkpoint-N`, or 0 for any other name."""
    step = Path(checkpoint).name.removeprefix("checkpoint-")
    return int(step) if step.isdigit() else 0


def last_whole_checkpoint(output_dir: str | os.PathLike) -> str | None:
    """Return the latest checkpoint in `output_dir` that was saved completely, if there is one."""
    newest_first = sorted(filter(step_of, Path(output_dir).glob("checkpoint-*")), key=step_of, reverse=True)
    return next(map(str, filter(is_whole, newest_first)), None)


def find_checkpoint(output_dir: str, given: str | os.PathLike | bool | None) -> str | None:
    """Resolve a value of `resume_from_checkpoint`: a folder, true for the latest checkpoint, or false for none."""
    if str(given).lower() in ("none", "false"):
        return None
    if str(given).lower() == "true":
        given = last_whole_checkpoint(output_dir) or f"{output_dir}/checkpoint-*"
    if not is_whole(str(given)):
        raise ValueError(f"There is no whole checkpoint at {given} to resume from.")
    return str(given)


def holds_model(folder: str | os.PathLike) -> bool:
    """Return whether the weights of a model or an adapter are saved directly in `folder`."""
    return any(any(Path(folder).glob(f"*model*.{kind}")) for kind in ("safetensors", "bin"))


def is_inside(checkpoint: str | None, output_dir: str | os.PathLike) -> bool:
    """Return whether `checkpoint` is a direct subfolder of `output_dir`."""
    return checkpoint is not None and Path(checkpoint).resolve().parent == Path(output_dir).resolve()


def other_checkpoints(output_dir: str | os.PathLike, resumed_from: str | None) -> list[Path]:
    """Return the checkpoints in `output_dir` that are not earlier steps of the run that is starting.

    If they stayed, a retry could resume from one of them, and `save_total_limit` would delete them.
    """
    own_steps = step_of(str(resumed_from)) if is_inside(resumed_from, output_dir) else 0
    return [path for path in Path(output_dir).glob("checkpoint-*") if step_of(path) > own_steps and is_whole(path)]


def set_aside(paths: Iterable[Path], folder: str | os.PathLike) -> None:
    """Move an earlier run's files into a new subfolder of `folder`, whose name keeps it out of `push_to_hub`."""
    if not (paths := sorted(paths)):
        return
    aside = Path(mkdtemp(prefix="_superseded-", dir=folder))
    for path in paths:
        (target := aside / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        path.rename(target)
    logger.warning("An earlier run left %s in %s. It is now in %s.", ", ".join(p.name for p in paths), folder, aside)
