"""Finished runs on disk, so that the study resumes where it stopped and several processes can share it."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_cgao.records import write_whole


@dataclass(frozen=True)
class Store:
    """A folder of results.

    Attributes:
        waits: Whether to wait for a run that another process is making. If not, its result is None.
    """

    folder: Path
    data_root: str | None
    waits: bool = field(default=True, compare=False)

    @property
    def patient(self) -> Store:
        """For a result without which nothing else can go on."""
        return replace(self, waits=True)

    def once(self, name: str, compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The result saved as `name`, from `compute` if there is none yet."""
        file = self.folder / f"{name}.json"
        try:
            with FileLock(file.with_suffix(".lock"), timeout=-1 if self.waits else 0):
                if not file.exists():
                    start, result = time.monotonic(), compute(*arguments, **options)
                    write_whole(json.dumps(result, default=lambda array: array.tolist()), file)
                    print(f"Finished {name} in {time.monotonic() - start:.0f} s", flush=True)
        except Timeout:
            return None
        return json.loads(file.read_bytes())
