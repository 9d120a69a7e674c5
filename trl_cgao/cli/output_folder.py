"""A command's `output_dir`: the same command continues an unfinished run in it, and none overwrites a finished one."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from datasets import Dataset
from filelock import FileLock, Timeout

from ..checkpoints import find_checkpoint, last_whole_checkpoint
from ..records import digest, read_record, write_record

logger = logging.getLogger(__name__)

# Trainers upload no file whose name starts with an underscore.
_COMMAND_FILE, _LOCK_FILE = "_cgao_command.json", "_cgao.lock"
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
        self.checkpoint, last = find_checkpoint(args.output_dir, args.resume_from_checkpoint), None
        earlier = read_record(file) if (file := self._path / _COMMAND_FILE).exists() else {}
        is_interrupted = earlier.get("settings") == settings and not earlier["finished"] and not args.save_only_model
        if self.checkpoint is None and is_interrupted:
            self.checkpoint = last_whole_checkpoint(self._path)
            if self.checkpoint:
                logger.warning("Continuing the unfinished run from %s.", self.checkpoint)
        elif self.checkpoint is None or not Path(self.checkpoint).resolve().is_relative_to(self._path.resolve()):
            protect_earlier_run(self._path)
        else:
            last = last_whole_checkpoint(self._path)
        # Going back to an earlier checkpoint leaves later ones that this run did not make.
        goes_back = last is not None and not Path(last).samefile(str(self.checkpoint))
        self._settings = None if goes_back else settings

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the run and everything that it saves."""
        if not self._writes:
            yield
            return
        try:
            lock = FileLock(self._path / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise SystemExit(f"Another run is writing to {self._path}.") from None
        with lock:
            write_record({"settings": self._settings, "finished": False}, self._path / _COMMAND_FILE)
            yield
            write_record({"settings": self._settings, "finished": True}, self._path / _COMMAND_FILE)


def protect_earlier_run(output_dir: str | Path) -> None:
    if any(Path(output_dir).glob("*model*.safetensors")):
        raise ValueError(f"{output_dir} already holds a trained model. Delete it, or choose another `--output_dir`.")
    if last := last_whole_checkpoint(output_dir):
        raise ValueError(
            f"{output_dir} holds an unfinished run that this command would not repeat exactly. "
            f"To continue it all the same, add `--resume_from_checkpoint {last}`."
        )


def settings_digest(args: Any, options: list[Any], splits: Mapping[str, Dataset]) -> str:
    """Stands for all that decides a run's result: its config, other `options` and data. Options can hold secrets."""
    config = {name: value for name, value in args.to_dict().items() if name not in _NO_BEARING_ON_THE_RESULT}
    others = list(map(asdict, options))
    data = [digest(batch) for split in splits.values() for batch in split.iter(1000)]
    return digest([config, args.world_size, others, data, _contents(json.dumps(others, default=str))])


def _contents(options: str) -> list[str]:
    """The digests of the local models and reward functions that some word of `options` names."""
    paths = [Path(word) for word in sorted(set(re.findall(r"[\w./~-]{2,200}", options)))]
    files = [
        file for path in paths for file in ([path] if path.suffix == ".py" else sorted(path.glob("*.safetensors")))
    ]
    digests = []
    for file in filter(Path.is_file, files):
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests
