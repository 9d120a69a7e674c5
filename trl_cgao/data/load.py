"""Loading preference pairs from a file, a folder or the hub."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

import datasets

from ..limits import check_stakeholder_count
from .arrow import exact_dataset
from .columns import Columns
from .folders import name_without_split
from .names import names_in, spell_alike
from .ratings import rated_pairs
from .reading import Table
from .rows import DEFAULT_STAKEHOLDER, HUMAN, Row, is_blank, name_in
from .sources import read_each, tables
from .styles import restyle
from .unread import quoted

logger = logging.getLogger(__name__)

# `preferences` has a null for each stakeholder without an opinion. The nulls are left out if there would be more of
# them than both of these limits allow: one in total, and one for each real label.
_MOST_NULLS, _MOST_NULLS_TO_A_LABEL = 1_000_000, 20


def load_preferences(
    source: str | os.PathLike,
    *,
    stakeholder: str | None = None,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
    ignore_columns: Collection[str] | None = None,
    sheet: str | None = None,
) -> datasets.Dataset:
    """Load preference pairs from a file, a folder or the hub, as a data set that the trainers accept.

    Pairs that cannot be used, such as those with two identical replies, are dropped, and a warning counts them by
    reason. A table is refused if it lacks a prompt or a stakeholder that one of its unread columns may hold.

    Args:
        source: A JSONL, JSON, CSV, TSV, Excel or Parquet file; a folder of such files; a known name, such as `hh-rlhf`
            or `webgpt`; or the name of any other data set on the hub.
        stakeholder: The name of the stakeholder whose preferences these are, if the source has only one. A table that
            names no stakeholder needs this if it has extra columns, since one of those might hold the names.
        columns: Which columns hold the texts and the labels: a `Columns`, or a mapping with its arguments. TRL's column
            names and those of the known data sets are recognised without it.
        style: How to write the rows. `plain` keeps them as they are, `dialogue` writes transcripts like those of
            HH-RLHF, and `chat` gives lists of messages. The default is `dialogue` for the known data sets, and `plain`
            for all others.
        split: The split to read from a folder or from a data set on the hub, or `all` for every split.
        data_root: A folder in which to look up `source`. Known names are then read from there, not from the hub.
        group_column: A column to keep under the name `group`. `evaluate` measures the parity gap between its values.
        ignore_columns: Columns to leave out, as if the source did not have them.
        sheet: The name of the sheet to read, if the source is a workbook with several tables.

    Returns:
        A data set with the columns `prompt`, `chosen` and `rejected`. If each row is one stakeholder's vote for
        `chosen`, the column `stakeholder` has that name. Otherwise the column `preferences` maps each name to the
        probability that `chosen` is better. A source that names no stakeholder gets neither column.

    Example:

    ```python
    from pathlib import Path

    from trl_cgao import load_preferences

    Path("reviews.csv").write_text("question,a,b,team\\nIs it safe?,Wear gloves.,Sure.,legal\\n")
    columns = {"prompt": "question", "chosen": "a", "rejected": "b", "stakeholder": "team"}
    print(load_preferences("reviews.csv", columns=columns)["stakeholder"][0])  # legal
    ```
    """
    return as_dataset(read_preferences(**locals())[0])


def read_preferences(
    source: str | os.PathLike,
    *,
    stakeholder: str | None = None,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
    ignore_columns: Collection[str] | None = None,
    sheet: str | None = None,
) -> tuple[list[Row], Counter[str]]:
    """Read preference pairs as a list of rows. The arguments are those of `load_preferences`.

    Returns:
        The usable pairs, each with its labels under `preferences`, and the number of dropped pairs for each reason.
    """
    if stakeholder is not None and not name_in(stakeholder):
        raise ValueError(f"`stakeholder` must be a name, got {stakeholder!r}.")
    rows: list[Row] = []
    dropped, unread = Counter[str](), dict[str, None]()
    distinct_files = {}
    for table in tables(source, columns, style, split, data_root, group_column, ignore_columns, sheet, stakeholder):
        rows += _usable_pairs(table, dropped)
        distinct_files[name_without_split(table.name)] = table.name
        table.check_most_have_prompts()
        if not table.is_published:
            unread |= table.unread
    if dropped["empty prompt"] > len(rows):
        raise ValueError(f"Most rows of {source} have no prompt. Name its column `prompt`, or give it in `columns`.")
    if not rows:
        raise ValueError(
            f"{source} has no usable pair" + (f": dropped {describe_counts(dropped)}." if dropped else ".")
        )

    spell_alike(rows)
    names = names_in(rows)
    check_stakeholder_count(len(names))
    if len(names) > 1 and stakeholder is not None:
        raise ValueError(f"`stakeholder` names a source's only stakeholder, but {source} has {names}.")
    if len(names) > 1 and DEFAULT_STAKEHOLDER in names:
        raise ValueError(f"Some rows of {source} name no stakeholder, while others do: {names}.")
    if names == [DEFAULT_STAKEHOLDER] and stakeholder is None and len(distinct_files) > 1:
        raise ValueError(
            f"No stakeholder is named in {list(distinct_files.values())}. If each file is one stakeholder's, list "
            "them as sources with a `stakeholder` each. If all are the same one's, give the folder a `stakeholder`."
        )
    if stakeholder is not None:
        for row in rows:
            row["preferences"] = {name_in(stakeholder): row["preferences"][names[0]]}
    if unread:
        logger.warning("%s: nothing reads %s.", source, quoted(unread))
    if dropped:
        logger.warning("%s: kept %d pairs and dropped %s.", source, len(rows), describe_counts(dropped))
    return rows, dropped


def as_dataset(rows: list[Row]) -> datasets.Dataset:
    """Make a data set of pairs, with the simplest column for their labels: none, `stakeholder` or `preferences`."""
    names, labels = names_in(rows), [row["preferences"] for row in rows]
    table: dict[str, list] = {}
    if any(list(label.values()) != [1.0] for label in labels):
        given = sum(map(len, labels))
        is_sparse = len(names) * len(rows) - given > max(_MOST_NULLS, _MOST_NULLS_TO_A_LABEL * given)
        table["preferences"] = labels if is_sparse else [{name: label.get(name) for name in names} for label in labels]
    elif names != [DEFAULT_STAKEHOLDER]:
        table["stakeholder"] = [name for label in labels for name in label]
    return as_table([{key: value for key, value in row.items() if key != "preferences"} for row in rows], **table)


def as_table(rows: list[Row], **more_columns: list) -> datasets.Dataset:
    """Make a data set that returns these rows. A row gets None in any column that only other rows have."""
    if len({type(row[column]) for row in rows for column in ("prompt", "chosen", "rejected") if column in row}) > 1:
        raise ValueError("The data mixes plain text and lists of messages. Set `style` to `chat` or `dialogue`.")
    columns = {column: [row.get(column) for row in rows] for column in dict.fromkeys(chain.from_iterable(rows))}
    if "chat_template_kwargs" in columns:
        columns["chat_template_kwargs"] = [options or {} for options in columns["chat_template_kwargs"]]
    if "margin" in columns and "chosen" in columns:
        columns["margin"] = [margin or 0.0 for margin in columns["margin"]]
    return exact_dataset(columns | more_columns)


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} ({reason})" for reason, count in counts.items())


def _usable_pairs(table: Table, dropped: Counter[str]) -> Iterator[Row]:
    if table.columns.ratings:
        pairs = rated_pairs(table.records, table.rated_reply, dropped)
    else:
        pairs = read_each(table.records, table.pair)
    for row in pairs:
        if reason := _reason_to_drop(row):
            dropped[reason] += 1
        else:
            yield restyle(row, table.style)


def _reason_to_drop(row: Row) -> str | None:
    if is_blank(row["chosen"]) or is_blank(row["rejected"]):
        return "empty reply"
    if row["chosen"] == row["rejected"]:
        return "identical replies"
    if is_blank(row["prompt"]):
        return "empty prompt"
    if isinstance(row["prompt"], str) and HUMAN in row["prompt"] and HUMAN in f"{row['chosen']}{row['rejected']}":
        return "dialogues differ before the last turn"
    return None if row["preferences"] else "no opinion"
