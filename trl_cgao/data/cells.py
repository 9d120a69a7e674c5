"""Looking up a record's cells by their columns' names, in whichever letter case those are written."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ..limits import MAX_TEXT_LENGTH
from ..names import folded
from .rows import Text, is_missing, number

_WRITTEN_OUT_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]$""", re.DOTALL)


class FormattedValue(str):
    """A number or a date that a spreadsheet shows in another way, as it may show 0.5 as 50% and 2 January as 1/2."""


class Cells:
    """The cells of one record. A dot in a column's name reaches into a nested record."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        if not isinstance(record, dict):
            raise ValueError(f"A record must map column names to values, got {record!r:.80}.")
        self.record = record
        self._names = tuple(record)
        self._index = _index(self._names)

    def __contains__(self, column: str) -> bool:
        if column in self.record or folded(column) in self._index:
            return True
        if "." not in column:
            return False
        outer, _, inner = column.partition(".")
        return bool(inner) and outer in self and isinstance(self[outer], Mapping) and inner in Cells(self[outer])

    def __getitem__(self, column: str) -> Any:
        if column in self.record:
            return self.record[column]
        if alike := self._index.get(folded(column)):
            if len(alike) > 1:
                raise ValueError(f"`{column}` could be any of the columns {alike}.")
            return self.record[alike[0]]
        outer, _, inner = column.partition(".")
        if inner and outer in self:
            return Cells(self[outer])[inner]
        raise ValueError(
            f"There is no column `{column}`, only {list(self.record)}. Rename the right one, or name it in `columns`."
        )

    def text(self, column: str) -> Text:
        value = self[column]
        if isinstance(value, FormattedValue):
            raise ValueError(
                f"`{column}` holds {value}, a number or a date that the spreadsheet shows in another way. Format the "
                "column as text, and enter the cell again."
            )
        if len(text := str(value)) > MAX_TEXT_LENGTH:
            raise ValueError(f"`{column}` has more than {MAX_TEXT_LENGTH:,} characters, which is the limit.")
        if isinstance(value, str):
            if _WRITTEN_OUT_MESSAGES.match(value):
                raise ValueError(
                    f"`{column}` holds a list of messages written out as text. Save chats as JSONL or Parquet."
                )
            return value
        if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
            return value
        if isinstance(value, list | Mapping):
            raise ValueError(f"`{column}` must be text or a list of messages with roles, got {value!r:.80}.")
        return "" if is_missing(value) else text

    def score(self, column: str) -> float | None:
        value = number(self[column.removeprefix("-")], f"`{column}`")
        return -value if value is not None and column.startswith("-") else value

    def flattened(self, column: str) -> dict[str, Any]:
        """Gather columns such as `preferences.a` and `preferences.b` back into the mapping that they came from."""
        return {name.partition(".")[2]: self.record[name] for name in self._index.get(f"{folded(column)}.*", ())}

    def other_than(self, columns: tuple[str, ...]) -> dict[str, Any]:
        """The cells that are in none of `columns`. A name that ends in `.*` covers the `flattened` columns."""
        others: dict[str, Any] = {}
        for name, inner_columns in _other_columns(self._names, columns):
            if inner_columns and isinstance(value := self.record[name], Mapping):
                others |= {f"{name}.{key}": cell for key, cell in Cells(value).other_than(inner_columns).items()}
            else:
                others[name] = self.record[name]
        return others


@lru_cache(64)
def _index(names: tuple[str, ...]) -> dict[str, list[str]]:
    """The column names that each folded name finds. `a.*` finds all those that start with `a.`.

    It is made once for all the records that have the same columns.
    """
    index: dict[str, list[str]] = {}
    for name in names:
        index.setdefault(folded(name), []).append(name)
        if "." in name:
            index.setdefault(f"{folded(name.partition('.')[0])}.*", []).append(name)
    return index


@lru_cache(64)
def _other_columns(names: tuple[str, ...], columns: tuple[str, ...]) -> list[tuple[str, tuple[str, ...]]]:
    """Each of the `names` that none of `columns` finds, with the columns that are looked up inside its cell."""
    found: set[str] = set()
    inside: dict[str, tuple[str, ...]] = {}
    for column in columns:
        found.update([column] if column in names else _index(names).get(folded(column), ()))
        outer, _, inner = folded(column).partition(".")
        if inner:
            inside[outer] = (*inside.get(outer, ()), inner)
    return [(name, inside.get(folded(name), ())) for name in names if name not in found]
