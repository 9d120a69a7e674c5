"""Names as people read them, without the characters that cannot be seen."""

import unicodedata
from functools import lru_cache

import regex

_INVISIBLE = regex.compile(r"[[\p{Control}\p{Format}\p{Surrogate}\p{Default_Ignorable_Code_Point}]--\s]", regex.V1)
_TERMINAL_CODE = regex.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A table repeats the same few names in every row.
_REMEMBERED_NAMES = 4096


@lru_cache(_REMEMBERED_NAMES)
def clean_name(name: str) -> str:
    """`name` without invisible and control characters, and with one space between its words. It is safe to print."""
    visible = _INVISIBLE.sub("", _TERMINAL_CODE.sub("", name))
    return unicodedata.normalize("NFC", " ".join(visible.split()))


@lru_cache(_REMEMBERED_NAMES)
def folded(name: str) -> str:
    """Equal for all ways to write one name, in any letter case or width."""
    return clean_name(unicodedata.normalize("NFKC", clean_name(name)).casefold())
