"""Cleaning the names of stakeholders and columns, so that two names that look the same are the same."""

import unicodedata
from functools import lru_cache

import regex

_INVISIBLE = regex.compile(r"[[\p{Control}\p{Format}\p{Surrogate}\p{Default_Ignorable_Code_Point}]--\s]", regex.V1)
_TERMINAL_CODE = regex.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# A table repeats the same few names in every row.
_CACHE_SIZE = 4096


@lru_cache(_CACHE_SIZE)
def clean_name(name: str) -> str:
    """Remove invisible and control characters, and leave one space between words. The result is safe to print."""
    visible = _INVISIBLE.sub("", _TERMINAL_CODE.sub("", name))
    return unicodedata.normalize("NFC", " ".join(visible.split()))


@lru_cache(_CACHE_SIZE)
def folded(name: str) -> str:
    """The form in which names are compared. It is the same whatever their letter case or character width."""
    return clean_name(unicodedata.normalize("NFKC", clean_name(name)).casefold())
