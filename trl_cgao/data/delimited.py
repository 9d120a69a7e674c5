"""Records from CSV and TSV text."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from ..limits import MAX_TEXT_LENGTH
from .grids import Grid, Header, find_header, grid_records
from .rows import Records

# A whole cell of a TSV, in quotes as a spreadsheet writes them.
_QUOTED_CELL = re.compile(r'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)"(?![^\t\r\n])')
_REASON_TO_QUOTE = re.compile(r"[,;\r\n]|^\s|\s$|^$")


def delimited_records(text: str, wanted: Collection[str], is_tsv: bool) -> Records:
    csv.field_size_limit(MAX_TEXT_LENGTH)
    # Each of several files that were joined may start with a byte-order mark.
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(text, newline="")]
    if text.startswith("```") and lines[-1].strip() == "```":
        lines.pop()
    delimiter, header = _find_delimiter(lines, wanted)
    del lines[: header.number - 1]
    titles, first = [*lines[:2], "", ""][:2]
    # A space at the start of a reply is part of it, unless the file puts a space after every delimiter.
    space_follows_delimiter = (
        min(titles.count(f"{delimiter} "), first.count(f"{delimiter} ")) >= titles.count(delimiter) > 0
    )
    has_tabs = delimiter == "\t" and (is_tsv or header.width > 1)
    quoting = csv.QUOTE_NONE if has_tabs and _quotes_are_text(lines, header.number) else csv.QUOTE_MINIMAL
    grid = _grid(
        lines,
        header.number,
        delimiter=delimiter,
        skipinitialspace=space_follows_delimiter,
        quoting=quoting,
        strict=True,
    )
    return grid_records(grid, "line")


def _find_delimiter(lines: list[str], wanted: Collection[str]) -> tuple[str, Header]:
    """Find the delimiter that gives the best header.

    The tab wins a tie, so that the texts in a table with a single column keep their commas.
    """

    def header_quality(item: tuple[str, Header]) -> tuple[int, int, int]:
        _, header = item
        return header.wanted_columns, -header.number if header.wanted_columns else 0, header.width

    return max(((one, find_header(_rows_until_an_error(lines, one), wanted)) for one in "\t,;"), key=header_quality)


def _grid(lines: Iterable[str], first_line: int, **dialect: Any) -> Grid:
    """Each row with the line on which it starts."""
    table, line = csv.reader(lines, **dialect), first_line
    try:
        for cells in table:
            yield line, cells
            line = first_line + table.line_num
    except csv.Error as error:
        hint = "" if "limit" in str(error) else ' A cell with a quote in it must be in quotes, with its own as "".'
        raise ValueError(f"line {line}: {error}.{hint}") from error


def _rows_until_an_error(lines: list[str], delimiter: str) -> Grid:
    """The rows as far as they can be read with a delimiter that may be the wrong one."""
    with suppress(ValueError):
        yield from _grid(lines, 1, delimiter=delimiter, skipinitialspace=True)


def _quotes_are_text(lines: list[str], first_line: int) -> bool:
    """Whether the quotation marks in a TSV file are part of the text.

    Spreadsheets put quotes around some cells, while many programs simply join cells with tabs. A file is taken to be of
    the second kind if each line with a quote is a whole row, and a spreadsheet would not have put the quotes there.
    """
    with_quotes = [line for line in lines if '"' in line]
    if not with_quotes or any(line.count("\t") != lines[0].count("\t") for line in with_quotes):
        return False
    text = "".join(lines)
    quoted, has_stray_quotes = _QUOTED_CELL.findall(text), '"' in _QUOTED_CELL.sub("", text)
    if any("\t" in cell for cell in quoted):
        if not has_stray_quotes:
            _refuse_if_rows_are_whole_in_quotes_too(lines, first_line)
        return True
    if _QUOTED_CELL.search(lines[0]) or any('""' in cell for cell in quoted):
        return False
    return has_stray_quotes or not any(map(_REASON_TO_QUOTE.search, quoted))


def _refuse_if_rows_are_whole_in_quotes_too(lines: list[str], first_line: int) -> None:
    grid = _grid(lines, first_line, delimiter="\t")
    widths = {line: len(cells) for line, cells in grid if any("\t" in cell for cell in cells)}
    if set(widths.values()) == {lines[0].count("\t") + 1}:
        raise ValueError(
            f"line {min(widths)} has a quote that could be text, or could open a cell that takes in the next lines. "
            "Save the table as CSV, JSONL or .xlsx, where that is clear."
        )
