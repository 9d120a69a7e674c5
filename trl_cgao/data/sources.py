"""Finding a source's tables, on disk or on the hub."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets

from .files import Records, data_files, is_data_file, read_records
from .published import HUB_SOURCES, flatten_webgpt, hh_stakeholder, known_parts


def tables(source: str | os.PathLike, split: str, data_root: str | os.PathLike | None) -> Iterator[tuple[str, Records]]:
    """Each table of `source`, with the name of its folder."""
    source = os.fspath(source)
    root, parts = Path(data_root or "").expanduser(), known_parts(source)
    path = root / Path(source).expanduser()
    if parts and data_root is not None:
        paths = [root / part for part in parts]
    elif path.exists():
        paths = sorted(part for part in path.glob("*") if hh_stakeholder(part.name)) or [path]
    else:
        on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not (
            data_root or path.parent.exists() or is_data_file(path)
        )
        if not (parts or on_hub):
            raise FileNotFoundError(f"{path} is no file or folder, and not one of the known names {list(HUB_SOURCES)}.")
        for arguments in [HUB_SOURCES[part] for part in parts] or [{"path": source}]:
            table = datasets.load_dataset(**arguments, split=split)
            yield arguments.get("data_dir", ""), ((f"{source}, row {n}", row) for n, row in enumerate(table, start=1))
        return
    for file in (file for path in paths for file in data_files(path, split)):
        if not file.exists():
            raise FileNotFoundError(f"{file} is no file or folder.")
        yield file.absolute().parent.name, ((place, flatten_webgpt(record)) for place, record in read_records(file))


def at_each(records: Records, read: Callable[[Any], Any]) -> Iterator[Any]:
    """`read` of each record, with the record's place added to any error."""
    for place, record in records:
        try:
            yield read(record)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
