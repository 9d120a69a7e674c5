"""Prompts for the trainers that generate replies, from preference data or from a table of prompts."""

import json
import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ..limits import MAX_COLUMNS_BESIDE_A_PROMPT
from .cells import Cells
from .columns import Columns
from .rows import Row, is_blank
from .sources import read_each, tables
from .styles import restyle


def read_prompts(
    source: str | os.PathLike,
    *,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
    ignore_columns: Collection[str] | None = None,
    sheet: str | None = None,
) -> tuple[list[Row], Counter[str]]:
    """Read the distinct prompts of `source`. The arguments are those of `load_preferences`.

    A table without replies keeps its other columns, which reward functions receive.

    Returns:
        A row for each prompt, and the number of dropped rows for each reason.
    """
    rows: dict[str, Row] = {}
    dropped, kept_columns = Counter[str](), set[str]()
    for table in tables(source, columns, style, split, data_root, group_column, ignore_columns, sheet):
        for row in read_each(table.records, table.prompt):
            if is_blank(row["prompt"]):
                dropped["empty prompt"] += 1
                continue
            row = restyle(row, table.style)
            if rows.setdefault(json.dumps(row, default=str), row) is not row:
                dropped["repeated prompt"] += 1
            kept_columns.update(row)
        table.check_most_have_prompts()
    if not rows:
        raise ValueError(f"{source} has no prompt.")
    if len(kept_columns) > MAX_COLUMNS_BESIDE_A_PROMPT + 1:
        raise ValueError(
            f"{source} has more than {MAX_COLUMNS_BESIDE_A_PROMPT:,} columns beside its prompts, which is the limit."
        )
    return list(rows.values()), dropped


def holds_pairs(source: str | os.PathLike, **options: Any) -> bool:
    """Whether the first record of `source` has replies. The options are those of `load_preferences`."""
    for table in tables(source, **options):
        return table.columns.has_replies(next(read_each(table.records, Cells)))
    return False
