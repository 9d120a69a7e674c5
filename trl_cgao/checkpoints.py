"""Telling whole checkpoints from those that were cut short, and a run's own from those of another."""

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


def holds_model(folder: str | os.PathLike) -> bool:
    return any(any(Path(folder).glob(f"*model*.{kind}")) for kind in ("safetensors", "bin"))


def is_inside(checkpoint: str | None, output_dir: str | os.PathLike) -> bool:
    return checkpoint is not None and Path(checkpoint).resolve().parent == Path(output_dir).resolve()


def other_checkpoints(output_dir: str | os.PathLike, resumed_from: str | None) -> list[Path]:
    """Those that do not lead to the run that now starts. They would pass for its own, and be deleted as old."""
    own_steps = step_of(str(resumed_from)) if is_inside(resumed_from, output_dir) else 0
    return [path for path in Path(output_dir).glob("checkpoint-*") if step_of(path) > own_steps and is_whole(path)]


def set_aside(paths: Iterable[Path], folder: str | os.PathLike) -> None:
    """Move what an earlier run left in `folder` to a new folder there. Trainers upload none with such a name."""
    if not (paths := sorted(paths)):
        return
    aside = Path(mkdtemp(prefix="_superseded-", dir=folder))
    for path in paths:
        (target := aside / path.relative_to(folder)).parent.mkdir(exist_ok=True)
        path.rename(target)
    logger.warning("An earlier run left %s in %s. It is now in %s.", ", ".join(p.name for p in paths), folder, aside)
