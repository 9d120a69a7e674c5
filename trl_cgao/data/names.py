"""Stakeholders' names in the data, and the typos that would turn one stakeholder into two."""

import re
from collections import Counter
from collections.abc import Iterable
from difflib import SequenceMatcher

from ..names import folded
from .rows import Row

_FEW_ROWS = 5
# A name counts as more common, or far more common, than another if it has this many times its rows.
_MORE_COMMON, _FAR_MORE_COMMON = 5, 20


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


def check_no_stray_name(counts: Counter[str], where: str) -> None:
    """Refuse a name that looks like a typo, since every name in the data would become an equal stakeholder.

    Args:
        counts: The number of rows of each name.
        where: What the message calls the data.
    """
    spellings: dict[str, str] = {}
    for name, count in counts.most_common():
        if (usual := spellings.setdefault(folded(name), name)) != name:
            raise ValueError(
                f"The names {usual!r} ({_rows(counts[usual])}) and {name!r} ({_rows(count)}) in {where} differ only "
                "in letter case or width. Spell them alike, as `load_preferences` does, or list both in `stakeholders`."
            )
        is_rare = count < _FEW_ROWS
        enough = count * (_MORE_COMMON if is_rare else _FAR_MORE_COMMON)
        meant = close_spelling(name, (other for other in counts if counts[other] >= enough))
        others_mean = (counts.total() - count) / max(len(counts) - 1, 1)
        if meant or (is_rare and others_mean >= count * _FAR_MORE_COMMON):
            hint = f" Is it a misspelling of {meant!r}, which has {_rows(counts[meant])}?" if meant else ""
            raise ValueError(
                f"The name {name!r} has only {_rows(count)} in {where}, but would count as much as any other "
                f"stakeholder.{hint} Correct the data or, if the name is right, list everyone in `stakeholders`."
            )


def close_spelling(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate of which `name` is most likely a misspelling, if any."""
    similarities = {candidate: _similarity(folded(name), folded(candidate)) for candidate in candidates}
    return max((one for one in similarities if similarities[one] >= 0.75), key=similarities.__getitem__, default=None)


def _similarity(first: str, second: str) -> float:
    """How alike two names are, from 0 to 1.

    Names that differ in a number or a whole word, such as `team a` and `team b`, get a low score.
    """
    if re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return 0.0
    words = [re.split(r"[\W_]+", name) for name in (first, second)]
    common_words = set(words[0]) & set(words[1])
    first, second = ("".join(word for word in own if word not in common_words) for own in words)
    return SequenceMatcher(None, first, second).ratio()


def _rows(count: int) -> str:
    return f"{count:,} row" + "s" * (count != 1)
