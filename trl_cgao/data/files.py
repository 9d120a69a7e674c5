"""Reading the records of a local file. Each comes with its place in the file, for error messages.

Text formats do not go through `datasets`, whose readers guess types: they turn the reply "007" into 7.0 and
"2020-01-02" into a timestamp.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import pyarrow.parquet

from ..limits import check_unpacked_size
from .arrow import BATCH_SIZE, arrow_records
from .delimited import delimited_records
from .rows import Records, check_no_repeat
from .workbooks import workbook_records

FORMATS = [".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet"]


def read_records(file: Path, wanted: Collection[str] = (), sheet: str | None = None) -> Records:
    """The records of `file`.

    Args:
        wanted: The columns that may be looked up. They tell the header apart from a title above it.
        sheet: The sheet to read, if the file is a workbook.
    """
    if not is_data_file(file):
        raise ValueError(f"{file} must end in one of {FORMATS}, with or without .gz after it.")
    try:
        for place, record in _records(file, wanted, sheet):
            yield f"{file}, {place}", record
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{file}, line {line}: This is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    except (ValueError, OSError, EOFError, RecursionError, BadZipFile, zlib.error) as error:
        raise ValueError(f"{file} cannot be read: {error}") from error


def is_data_file(file: Path) -> bool:
    return name_without_gz(file).suffix in FORMATS


def name_without_gz(file: Path) -> Path:
    return Path(file.name.lower().removesuffix(".gz"))


def _records(file: Path, wanted: Collection[str], sheet: str | None) -> Records:
    match suffix := name_without_gz(file).suffix:
        case ".xlsx":
            content = io.BytesIO(_read_bytes(file))
            check_unpacked_size(sum(part.file_size for part in ZipFile(content).infolist()), file.stat().st_size)
            return _within_limit(workbook_records(content, wanted, sheet), file)
        case ".parquet":
            table = pyarrow.parquet.ParquetFile(io.BytesIO(_read_bytes(file)))
            return _within_limit(arrow_records(table.schema_arrow, table.iter_batches(BATCH_SIZE), wanted), file)
        case ".csv" | ".tsv":
            return delimited_records(_read_text(file), wanted, is_tsv=suffix == ".tsv")
        case _:
            return _json_records(_read_text(file), may_be_array=suffix == ".json")


def _read_bytes(file: Path) -> bytes:
    if file.suffix.lower() != ".gz":
        return file.read_bytes()
    content = io.BytesIO()
    with gzip.open(file) as stream:
        for chunk in iter(partial(stream.read, 1 << 20), b""):
            content.write(chunk)
            check_unpacked_size(content.tell(), file.stat().st_size)
    return content.getvalue()


def _read_text(file: Path) -> str:
    content = _read_bytes(file)
    return content.decode(json.detect_encoding(content))


def _within_limit(records: Records, file: Path) -> Records:
    """Count the size of records as they are read.

    Workbooks and Parquet files store a repeated text only once, so their unpacked size says too little.
    """
    unpacked, packed = 0, file.stat().st_size
    for place, record in records:
        unpacked += len(place) + sum(len(column) + len(str(value)) for column, value in record.items())
        check_unpacked_size(unpacked, packed)
        yield place, record


def _json_records(text: str, may_be_array: bool) -> Records:
    """A series of JSON values, which covers both JSON Lines and a file that is one array of records."""
    decoder, content = json.JSONDecoder(object_pairs_hook=_object_without_repeats), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", start, found.start())
        try:
            value, end = decoder.raw_decode(text, start := found.start())
        except json.JSONDecodeError:
            raise
        except ValueError as error:
            raise ValueError(f"from line {line} on, {error}") from error
        if isinstance(value, list) and may_be_array:
            yield from ((f"record {number}", record) for number, record in enumerate(value, start=1))
        else:
            yield f"line {line}", value


def _object_without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a JSON object with a repeated key, of which Python's reader would silently keep the last value."""
    if len(result := dict(items)) < len(items):
        check_no_repeat([key for key, _ in items], f"the object {result!r:.80} has the key")
    return result
