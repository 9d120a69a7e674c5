"""Prompts for the trainers that generate replies, from preference data or from a table of prompts."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from .columns import Columns
from .load import checked_options, layout_of
from .rows import Row, is_blank
from .sources import at_each, tables
from .styles import restyle


def read_prompts(
    source: str | os.PathLike,
    *,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
) -> tuple[list[Row], Counter[str]]:
    """The different prompts of `source`, and the dropped rows by reason. The arguments are `read_preferences`'s.

    A table without replies keeps its other columns, which reward functions receive.
    """
    read = partial(_prompt_row, checked_options(columns, style), style, group_column)
    rows: dict[str, Row] = {}
    dropped = Counter[str]()
    for _, records in tables(source, split, data_root):
        for row in at_each(records, read):
            if row is None:
                dropped["empty prompt"] += 1
            elif rows.setdefault(json.dumps(row, default=str), row) is not row:
                dropped["repeated prompt"] += 1
    if not rows:
        raise ValueError(f"{source} has no prompt.")
    return list(rows.values()), dropped


def holds_pairs(source: str | os.PathLike, **options: Any) -> bool:
    """Whether the first record of `source` has replies. The options are `read_preferences`'s."""
    columns = checked_options(options.get("columns"), None)
    for _, records in tables(source, options.get("split", "train"), options.get("data_root")):
        for answer in at_each(records, lambda record: layout_of(record, columns, None, None)[0].has_replies(record)):
            return answer
    return False


def _prompt_row(columns: Columns | None, style: str | None, group: str | None, record: Any) -> Row | None:
    columns, style = layout_of(record, columns, style, group)
    row = columns.prompt_row(record)
    return None if is_blank(row["prompt"]) else restyle(row, style)
