"""A command's `output_dir`: the same command continues an unfinished run in it, and none overwrites a finished one."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from datasets import Dataset
from filelock import FileLock, Timeout

from ..checkpoints import find_checkpoint, holds_model, is_inside, last_whole_checkpoint, other_checkpoints, set_aside
from ..records import Record, digest, read_record, write_record
from .recipe import structured

logger = logging.getLogger(__name__)

# Trainers upload no file whose name starts with an underscore.
_COMMAND_FILE, _LOCK_FILE = "_cgao_command.json", "_cgao.lock"
# Names that a file of the user's own could have too.
_SAVED_WITH_A_MODEL = (
    *("config.json", "adapter_config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt"),
)
_NO_BEARING_ON_THE_RESULT = ("output_dir", "run_name", "local_rank", "disable_tqdm", "resume_from_checkpoint")


class OutputFolder:
    """Refuses a folder that a run would damage.

    Args:
        args: The trainer's config.
        settings: The run's `settings_digest`.

    Attributes:
        checkpoint: Where the run continues from, if anywhere.
    """

    def __init__(self, args: Any, settings: str) -> None:
        self._path, self._writes = Path(args.output_dir), args.should_save
        self._is_resumable = not args.save_only_model
        self._found = earlier, last = self._look()
        asked = str(args.resume_from_checkpoint)
        is_interrupted = earlier.get("settings") == settings and not earlier["finished"] and self._is_resumable
        if is_interrupted and (asked == earlier["asked"] or args.resume_from_checkpoint is None):
            self._command, self.checkpoint = earlier, last or earlier["start"]
            if self.checkpoint:
                logger.warning("Continuing the unfinished run from %s.", self.checkpoint)
            return
        self.checkpoint = find_checkpoint(args.output_dir, args.resume_from_checkpoint)
        self._command = {"settings": settings, "asked": asked, "start": self.checkpoint}
        if not is_inside(self.checkpoint, self._path):
            protect_earlier_run(self._path)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the run and everything that it saves."""
        if not self._writes:
            yield
            return
        with locked(self._path, self._how_to_resume):
            if self._look() != self._found:
                raise SystemExit(f"Another run wrote to {self._path} while this one was starting.")
            # First, so that the same command never takes another run's checkpoint for its own.
            set_aside(other_checkpoints(self._path, self.checkpoint), self._path)
            write_record(self._command | {"finished": False}, self._path / _COMMAND_FILE)
            yield
            write_record(self._command | {"finished": True}, self._path / _COMMAND_FILE)

    def _how_to_resume(self) -> str:
        if (checkpoint := last_whole_checkpoint(self._path) or self._command["start"]) is None:
            return "There is no checkpoint yet, so the same command starts again. They come every `--save_steps`."
        if not self._is_resumable:
            return f"To continue, add `--resume_from_checkpoint {checkpoint}` to the same command."
        return f"Run the same command again to continue from {checkpoint}."

    def _look(self) -> tuple[Record, str | None]:
        file = self._path / _COMMAND_FILE
        return read_record(file) if file.exists() else {}, last_whole_checkpoint(self._path)


@contextmanager
def locked(folder: Path, how_to_resume: Callable[[], str]) -> Iterator[None]:
    """Keep other runs out of `folder`. After Ctrl-C, add the advice from `how_to_resume` to the interrupt."""
    try:
        lock = FileLock(folder / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise SystemExit(f"Another run is writing to {folder}.") from None
    try:
        with lock:
            yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(how_to_resume())
        raise


def protect_earlier_run(output_dir: str | Path) -> None:
    if holds_model(output_dir):
        raise ValueError(
            f"{output_dir} already holds a trained model. Choose another `--output_dir`, "
            "or train it further with `--resume_from_checkpoint true`."
        )
    if last := last_whole_checkpoint(output_dir):
        raise ValueError(
            f"{output_dir} holds an unfinished run that this command would not repeat exactly. "
            f"To continue it all the same, add `--resume_from_checkpoint {last}`."
        )
    theirs = [file for name in _SAVED_WITH_A_MODEL for file in Path(output_dir).glob(name)]
    if theirs and not Path(output_dir, _COMMAND_FILE).exists():
        raise ValueError(f"Saving the model would write over {theirs[0]}. Choose another `--output_dir`.")


def settings_digest(args: Any, options: list[Any], splits: Mapping[str, Dataset]) -> str:
    """Stands for all that decides a run's result: its config, other `options` and data. Options can hold secrets."""
    config = {name: value for name, value in args.to_dict().items() if name not in _NO_BEARING_ON_THE_RESULT}
    data = [digest(batch) for split in splits.values() for batch in split.iter(1000)]
    return digest([config, args.world_size, list(map(asdict, options)), data, files_digest(options)])


def files_digest(options: list[Any]) -> str:
    """Stands for the files that some dataclasses of options name."""
    files = _files_named_in(list(map(asdict, options)))
    return digest(sorted(_file_digest(file.resolve(), file.stat().st_mtime_ns) for file in files))


def _files_named_in(options: Any, key: str = "") -> Iterator[Path]:
    """The weights of local models, and the source of reward functions."""
    options = structured(key, options) if key == "stakeholders" else options
    if isinstance(options, dict | list):
        for name, value in options.items() if isinstance(options, dict) else enumerate(options):
            yield from _files_named_in(value, str(name))
    elif key == "function" and isinstance(options, str):
        source = options.rpartition(":")[0]
        file = source if source.endswith(".py") else getattr(sys.modules.get(source), "__file__", None)
        yield from [Path(file)] if file else []
    elif isinstance(options, str) and os.path.isdir(options):  # noqa: PTH112 (`Path` raises on a long text)
        yield from sorted(Path(options).glob("*.safetensors"))


@cache
def _file_digest(file: Path, modified_at: int) -> str:
    """Weights can take gigabytes, so a file is hashed again only if its modification time has changed."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
