"""Finding a source's tables, on disk or on the hub, and the columns by which each is read."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from ..checks import check_choice, check_keys
from ..names import folded
from .arrow import BATCH_SIZE, arrow_records
from .columns import Columns
from .files import is_data_file, read_records
from .folders import data_files, splits_in
from .published import HUB_SOURCES, PUBLISHED_COLUMNS, flatten_webgpt, hh_stakeholder, known_parts, published_columns
from .reading import Table
from .rows import Records
from .styles import STYLES


def tables(
    source: str | os.PathLike,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
    ignore_columns: Collection[str] | None = None,
    sheet: str | None = None,
    stakeholder: str | None = None,
) -> Iterator[Table]:
    """Each table of `source` that has records. The arguments are those of `load_preferences`."""
    if style is not None:
        check_choice("style", style, STYLES)
    if not (columns is None or isinstance(columns, Columns)):
        check_keys("columns", columns, [option.name for option in fields(Columns)])
        columns = Columns(**columns)
    if not isinstance(ignore_columns, Collection | None):
        raise ValueError(f"`ignore_columns` must be a list of columns, got {ignore_columns!r}.")
    wanted = {name for layout in ([columns] if columns else [Columns(), *PUBLISHED_COLUMNS]) for name in layout.names}
    wanted.update(filter(None, [group_column]))
    for name, folder, records in _find_records(os.fspath(source), split, data_root, wanted, sheet):
        if ignore_columns:
            records = _without_columns(records, [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns)
        if (first := next(records, None)) is None:
            continue
        published = published_columns(first[1])
        layout = columns or published or Columns()
        yield Table(
            name,
            chain([first], records),
            columns=replace(layout, group=group_column) if group_column else layout,
            style=style or ("dialogue" if published else "plain"),
            owner=hh_stakeholder(folder),
            is_published=layout is published,
            user_named_stakeholder=stakeholder is not None,
        )


def has_own_splits(source: str | os.PathLike, data_root: str | os.PathLike | None = None) -> bool:
    """Whether `source` is a folder or a data set on the hub that comes with validation and test splits."""
    paths, on_hub = _locate(os.fspath(source), data_root)
    splits = [*map(splits_in, paths), *(datasets.load_dataset(**arguments) for arguments in on_hub)]
    return all({"train", "validation", "test"} <= set(own) for own in splits)


def read_each(records: Records, read: Callable[[Any], Any]) -> Iterator[Any]:
    """Apply `read` to each record, and add the record's place to any error message."""
    for place, record in records:
        try:
            yield read(record)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error


def _find_records(
    source: str, split: str, data_root: str | os.PathLike | None, wanted: set[str], sheet: str | None
) -> Iterator[tuple[str, str, Records]]:
    """Each table's name, the name of its folder, and its records."""
    paths, on_hub = _locate(source, data_root)
    for arguments in on_hub:
        table = datasets.load_dataset(**arguments, split=split)
        records = arrow_records(table.data.schema, table.with_format("arrow").iter(BATCH_SIZE), wanted)
        yield source, arguments.get("data_dir", ""), ((f"{source}, {place}", row) for place, row in records)
    for file in [file for path in paths for file in data_files(path, split)]:
        if not file.exists():
            raise FileNotFoundError(f"{file} is no file or folder.")
        records = ((place, flatten_webgpt(record)) for place, record in read_records(file, wanted, sheet))
        yield str(file), file.absolute().parent.name, records


def _locate(source: str, data_root: str | os.PathLike | None) -> tuple[list[Path], list[dict[str, Any]]]:
    """The parts of `source`: paths on disk, or else the arguments that load them from the hub."""
    root, parts = Path(data_root or "").expanduser(), known_parts(source)
    path = root / Path(source).expanduser()
    if parts and data_root is not None:
        return [root / part for part in parts], []
    if path.exists():
        return [path], []
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not (data_root or path.parent.exists() or is_data_file(path))
    if not (parts or on_hub):
        raise FileNotFoundError(f"{path} is no file or folder, and not one of the known names {list(HUB_SOURCES)}.")
    return [], [HUB_SOURCES[part] for part in parts] or [{"path": source}]


def _without_columns(records: Records, columns: Collection[str]) -> Records:
    ignored = {folded(str(column)) for column in columns}

    def kept(record: Any, prefix: str) -> Any:
        if not (isinstance(record, dict) and any(column.startswith(prefix) for column in ignored)):
            return record
        paths = {name: prefix + folded(name) for name in record}
        return {name: kept(record[name], f"{path}.") for name, path in paths.items() if path not in ignored}

    return ((place, kept(record, "")) for place, record in records)
