"""Stakeholders' names in data, in which letter case makes no difference."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

from .rows import Row


def folded(name: str) -> str:
    """Equal for all ways to write one name."""
    return unicodedata.normalize("NFC", name.casefold())


def names_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["preferences"]))


def spell_alike(rows: list[Row], preferred: Iterable[str] = ()) -> None:
    """Give each name in the rows' `preferences` its `preferred` spelling, or else its most common one."""
    counts = Counter(name for row in rows for name in row["preferences"])
    spellings = {folded(name): name for name in [*reversed(dict(counts.most_common())), *preferred]}
    if all(spellings[folded(name)] == name for name in counts):
        return
    for row in rows:
        row["preferences"] = {spellings[folded(name)]: label for name, label in row["preferences"].items()}
