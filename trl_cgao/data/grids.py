"""Turning rows of cells under a header, as in a CSV file or a spreadsheet, into records."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, repeat
from statistics import median_low
from typing import NamedTuple

from ..names import clean_name, folded
from .rows import Records, check_no_repeat

# Each row's number in the file, and its cells.
Grid = Iterator[tuple[int, list[str]]]

_MOST_ROWS_ABOVE_A_HEADER = 30
_LONGEST_COLUMN_NAME = 1000
# A comment, Excel's note of the delimiter, or the start of a Markdown block.
_REMARK = re.compile(r"# \S|sep=|```")


class Header(NamedTuple):
    """A row that may be the header: its row number, its width, and how many of the wanted columns it names."""

    number: int
    width: int
    wanted_columns: int


def find_header(grid: Grid, wanted: Collection[str]) -> Header:
    """The row near the top that names most of the `wanted` columns, or else the first that is as wide as the table.

    A title may stand above it, if that is narrower or set off by an empty row. So a cell in the data that reads like
    a column's name does not make its row the header.
    """
    names = set(map(folded, wanted))
    candidates, widths = [], [0]
    for number, cells in islice(grid, _MOST_ROWS_ABOVE_A_HEADER):
        if (width := _width(cells)) and (width > max(widths) or not widths[-1]):
            found = names.intersection(folded(cell) for cell in cells if len(cell) <= _LONGEST_COLUMN_NAME)
            candidates.append(Header(number, width, len(found)))
        widths.append(0 if width and _REMARK.match(cells[0]) else width)
    if any(header.wanted_columns for header in candidates):
        return max(candidates, key=lambda header: header.wanted_columns)
    usual_width = median_low([width for width in widths if width] or [0])
    return next((header for header in candidates if header.width >= usual_width), Header(1, 0, 0))


def grid_records(grid: Grid, unit: str) -> Records:
    """The records of a grid that starts with its header. Error messages call a row a `unit`, such as "line"."""
    _, first = next(grid, (0, []))
    titles = list(map(clean_name, first))
    check_no_repeat(list(filter(None, titles)), "its header has the column")
    header = [title or f"column {number}" for number, title in enumerate(titles, start=1)]
    width = _width(titles)
    for number, cells in grid:
        if not (filled := _width(cells)):
            continue
        if filled > len(header):
            raise ValueError(f"{unit} {number} has {filled} cells, but the header has {len(header)}: {header}.")
        # Concatenated files repeat their header. In a table with one column, that cannot be told from data.
        if filled == width > 1 and all(a.strip() == b.strip() for a, b in zip(cells, first, strict=False)):
            continue
        record = dict(zip(header[: max(width, filled)], chain(cells, repeat("")), strict=False))
        # pandas and R number the rows in a first column without a name.
        if not titles[0] and (cells[0].isdigit() or not cells[0]):
            del record[header[0]]
        yield f"{unit} {number}", record


def _width(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
