"""Guards a command's `output_dir`: an unfinished run is continued, and a finished one is never overwritten."""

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
from transformers import TrainingArguments

from ..checkpoints import find_checkpoint, holds_model, is_inside, last_whole_checkpoint, other_checkpoints, set_aside
from ..records import Record, digest, read_record, write_record
from .recipe import parse_inline_yaml

logger = logging.getLogger(__name__)

# The leading underscore keeps these files out of `push_to_hub`.
_COMMAND_FILE, _LOCK_FILE = "_cgao_command.json", "_cgao.lock"
# Saving a model writes these files, and a user's own file could have the same name.
_SAVED_WITH_A_MODEL = (
    *("config.json", "adapter_config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt", "merges.txt"),
)
# These options do not affect the result, so a command that changes them still continues its run.
_IRRELEVANT_OPTIONS = ("output_dir", "run_name", "local_rank", "disable_tqdm", "resume_from_checkpoint")


class OutputFolder:
    """Decides whether a run starts afresh or resumes, and refuses a folder whose contents it would overwrite.

    Args:
        args: The trainer's config.
        settings: The run's `settings_digest`.

    Attributes:
        checkpoint: The checkpoint to resume from, or None to start afresh.
    """

    def __init__(self, args: TrainingArguments, settings: str) -> None:
        self._path, self._writes = Path(args.output_dir), args.should_save
        self._is_resumable = not args.save_only_model
        self._state_at_start = earlier, last = self._read_state()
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
        """Lock the folder while the run trains and saves, and mark the run as finished if that succeeds."""
        if not self._writes:
            yield
            return
        with locked(self._path, self._how_to_resume):
            if self._read_state() != self._state_at_start:
                raise SystemExit(f"Another run wrote to {self._path} while this one was starting.")
            # This comes before the command is recorded, so that a retry cannot resume from another run's checkpoint.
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

    def _read_state(self) -> tuple[Record, str | None]:
        """Return the record of the last command that ran in the folder, and its last complete checkpoint."""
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
    """Refuse a folder that holds a model, a checkpoint, or a file of the user's that saving would overwrite."""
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


def settings_digest(args: TrainingArguments, options: list[Any], splits: Mapping[str, Dataset]) -> str:
    """Hash everything that decides a run's result: its config, the other `options`, their files and the data.

    Only this hash is saved, because options can hold secrets such as a Hub token.
    """
    config = {name: value for name, value in args.to_dict().items() if name not in _IRRELEVANT_OPTIONS}
    data = [digest(batch) for split in splits.values() for batch in split.iter(1000)]
    return digest([config, args.world_size, list(map(asdict, options)), data, files_digest(options)])


def files_digest(options: list[Any]) -> str:
    """Hash the contents of the model weights and reward functions that these dataclasses of options name."""
    files = _files_named_in(list(map(asdict, options)))
    return digest(sorted(_file_digest(file.resolve(), file.stat().st_mtime_ns) for file in files))


def _files_named_in(options: Any, key: str = "") -> Iterator[Path]:
    """Search nested options for the weight files of local models and the source files of reward functions."""
    options = parse_inline_yaml(key, options) if key == "stakeholders" else options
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
