"""Reading the records of an Excel workbook. Each cell is read as the text that a CSV export would have."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import date, datetime, time
from itertools import count
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from ..names import folded
from .cells import FormattedValue
from .grids import Grid, Header, find_header, grid_records
from .rows import Records

logger = logging.getLogger(__name__)

# For each row with content, the texts by column. Both count from 1.
Texts = dict[int, dict[int, str]]


def workbook_records(content: IO[bytes], wanted: Collection[str], sheet_name: str | None) -> Records:
    sheet = _pick_sheet(_open(content, data_only=True), wanted, sheet_name)
    formulas = _open(content, data_only=False)[sheet.title]
    texts: Texts = defaultdict(dict)
    for cell in _cells(formulas):
        texts[cell.row][cell.column] = _text(sheet.cell(cell.row, cell.column), is_formula=cell.data_type == "f")
    top = _header_of(texts, wanted).number
    for merged in sheet.merged_cells.ranges:
        if merged.min_row > top and (text := texts[merged.min_row].get(merged.min_col)):
            for row, column in merged.cells:
                texts[row][column] = text
    # A column may have content without a title, so the header is as wide as the widest row.
    texts[top].setdefault(max((column for row in texts.values() for column in row), default=1), "")
    return grid_records(_grid(texts, (row for row in sorted(texts) if row >= top)), "row")


def _open(content: IO[bytes], data_only: bool) -> Any:
    with warnings.catch_warnings():
        # openpyxl warns of styles and extensions that would be lost on saving, but nothing is saved here.
        warnings.simplefilter("ignore", UserWarning)
        try:
            return openpyxl.load_workbook(content, data_only=data_only)
        except (KeyError, TypeError, SyntaxError) as error:
            raise ValueError(f"it is not a whole Excel workbook: {error}") from error


def _pick_sheet(workbook: Any, wanted: Collection[str], name: str | None) -> Any:
    """The sheet of this `name`, or else the only one with any of the `wanted` columns."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets if _cells(sheet)} or {"": workbook.worksheets[0]}
    if name is not None:
        titles = [title for title in sheets if folded(title) == folded(str(name))]
    else:
        titles = [title for title, sheet in sheets.items() if len(sheets) == 1 or _has_columns(sheet, wanted)]
    if len(titles) != 1:
        raise ValueError(
            f"it has data in the sheets {list(sheets)}. Name one of them as `sheet`. To read several, give each as a "
            "source of its own."
        )
    sheet = sheets.pop(titles[0])
    if sheets and name is None:
        logger.warning("Only the sheet %r is read. The sheets %s have no known column.", sheet.title, list(sheets))
    return sheet


def _has_columns(sheet: Any, wanted: Collection[str]) -> bool:
    texts: Texts = defaultdict(dict)
    for cell in _cells(sheet):
        texts[cell.row][cell.column] = str(cell.value)
    return _header_of(texts, wanted).wanted_columns > 0


def _header_of(texts: Texts, wanted: Collection[str]) -> Header:
    return find_header(_grid(texts, count(min(texts, default=1))), wanted)


def _cells(sheet: Any) -> list[Any]:
    """The cells with content. `iter_rows` would create all up to the last formatted one, perhaps billions."""
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _grid(texts: Texts, numbers: Iterable[int]) -> Grid:
    for number in numbers:
        row = texts.get(number, {})
        yield number, [row.get(column, "") for column in range(1, max(row, default=0) + 1)]


def _text(cell: Any, is_formula: bool) -> str:
    value, number_format = cell.value, cell.number_format
    if cell.data_type == "e":
        raise ValueError(f"the cell {cell.coordinate} holds the error {value}.")
    # A formula whose result is an empty text has no value either, but it has a text's type.
    if is_formula and value is None and cell.data_type == "n":
        raise ValueError(
            f"the cell {cell.coordinate} holds a formula without its result. Open the workbook in a spreadsheet "
            "program and save it or, if the cell is a text that starts with =, format it as text."
        )
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # A spreadsheet keeps 15 digits.
        text = str(value) if isinstance(value, int) else f"{value:.15g}"
        is_shown_so = number_format in ("General", "@") or (number_format == "0" and value == int(value))
    else:
        text = str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
        is_shown_so = isinstance(value, date) and number_format.lower().replace("\\", "").startswith("yyyy-mm-dd")
    return text if is_shown_so else FormattedValue(text)
