"""Preference data: reading it, checking it and splitting it."""

from .columns import Columns
from .load import load_preferences, read_preferences
from .splits import split_by_prompt

__all__ = ["Columns", "load_preferences", "read_preferences", "split_by_prompt"]
