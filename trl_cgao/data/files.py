"""Records from local files, each with its place for error messages.

Text formats do not go through `datasets`, whose readers guess types: they turn the reply "007" into 7.0 and
"2020-01-02" into a timestamp.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import fsspec
import pyarrow.parquet

from ..limits import MAX_TEXT_LENGTH

Records = Iterator[tuple[str, Any]]

_SPLIT_WORDS = {"test": "test"} | dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
_MOST_LINES_ABOVE_A_HEADER = 30


def data_files(path: Path, split: str) -> list[Path]:
    """The file itself, or a folder's data files. Those named as test or validation data are not in `train`."""
    if not path.is_dir():
        return [path]
    if (path / "dataset_info.json").exists() or (path / "dataset_dict.json").exists():
        raise ValueError(f"{path} is a saved `datasets` folder. Open it with `load_from_disk`, or save it as Parquet.")
    files = sorted(file for file in path.iterdir() if is_data_file(file) and not file.name.startswith("."))
    if not (selected := [file for file in files if split == "all" or split == _split_of(file)]):
        held = sorted(entry.name for entry in path.iterdir())
        raise ValueError(f"{path} holds no data file for the split {split!r}. It holds {held}.")
    return selected


def read_records(file: Path) -> Records:
    if not is_data_file(file):
        raise ValueError(f"{file} must end in one of {list(_READERS)}, with or without .gz after it.")
    try:
        for place, record in _READERS[_format(file)](file):
            yield f"{file}, {place}", record
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{file}, line {line}: This is not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, OSError, EOFError, RecursionError) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error


def is_data_file(file: Path) -> bool:
    return _format(file) in _READERS


def _format(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _split_of(file: Path) -> str:
    """From the last word of the name, as in `pairs_test.csv` and `test-00000-of-00002.parquet`."""
    stem = Path(file.name.lower().removesuffix(".gz")).stem
    *others, last = re.findall("[a-z]+", re.sub(r"-\d+-of-\d+.*", "", stem)) or [""]
    if last not in _SPLIT_WORDS and _SPLIT_WORDS.keys() & others:
        raise ValueError(
            f"The name of {file} leaves open whether it is held-out data. Rename it, or set `split` to `all`."
        )
    return _SPLIT_WORDS.get(last, "train")


def _read_bytes(file: Path) -> bytes:
    with fsspec.filesystem("file").open(str(file), compression="infer") as stream:
        return stream.read()


def _read_json(file: Path) -> Records:
    """A series of JSON values, which covers both JSON Lines and a file that is one array of records."""
    text = _read_bytes(file).decode("utf-8-sig")
    decoder, content = json.JSONDecoder(), re.compile(r"\S")
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", start, found.start())
        value, end = decoder.raw_decode(text, start := found.start())
        if isinstance(value, list) and _format(file) == ".json":
            yield from ((f"record {number}", record) for number, record in enumerate(value, start=1))
        else:
            yield f"line {line}", value


def _read_csv(file: Path) -> Records:
    csv.field_size_limit(MAX_TEXT_LENGTH)
    lines = list(io.StringIO(_read_bytes(file).decode("utf-8-sig"), newline=""))
    table = _csv_rows(lines, _header_line(lines))
    header = [name.strip() for name in next(table, ("", []))[1]]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise ValueError(f"its header has the column {repeated.pop()!r} more than once.")
    for place, cells in table:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(f"{place} has {len(cells)} cells, but the header has {len(header)}: {header}.")
        if any(cell.strip() for cell in cells) and [cell.strip().lstrip("\ufeff") for cell in cells] != header:
            yield place, dict(zip(header, chain(cells, [""] * len(header)), strict=False))


def _header_line(lines: list[str]) -> int:
    """A title may stand above it. It is the first line with a cell `prompt`, or else with two cells."""
    patterns = (r'(?i)(^|[,;\t])[ "]*prompt[ "]*([,;\t]|\r?$)', r"[^,;\t\s]\s*[,;\t]+\s*[^,;\t\s]")
    top = list(enumerate(lines[:_MOST_LINES_ABOVE_A_HEADER]))
    return next((number for pattern in patterns for number, line in top if re.search(pattern, line)), 0)


def _csv_rows(lines: list[str], skipped: int) -> Iterator[tuple[str, list[str]]]:
    """Each row with the line on which it starts. A header of one cell leaves commas in the texts."""
    header, first = [*lines[skipped:], "", ""][:2]
    delimiter = max("\t,;", key=header.count)
    # A reply's leading space matters, unless one follows every delimiter.
    spaced = min(header.count(f"{delimiter} "), first.count(f"{delimiter} ")) >= header.count(delimiter) > 0
    table, line = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=spaced, strict=True), skipped + 1
    try:
        for cells in table:
            yield f"line {line}", cells
            line = skipped + table.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}.") from error


def _read_parquet(file: Path) -> Records:
    rows = pyarrow.parquet.read_table(io.BytesIO(_read_bytes(file))).to_pylist(maps_as_pydicts="strict")
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
