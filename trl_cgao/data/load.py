"""From a file, a folder or a name to preference rows."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import chain, combinations
from typing import Any

import datasets

from ..checks import check_choice, check_keys
from ..limits import MAX_REPLIES_TO_A_PROMPT, check_stakeholder_count
from ..names import clean_name, folded
from .columns import Columns, compare
from .files import Records
from .names import names_in, spell_alike
from .published import hh_stakeholder, published_columns
from .rows import DEFAULT_STAKEHOLDER, HUMAN, Row, is_blank
from .sources import at_each, tables
from .styles import STYLES, restyle

logger = logging.getLogger(__name__)


def load_preferences(source: str | os.PathLike, **options: Any) -> datasets.Dataset:
    """Load preference pairs as a data set that the trainers accept, and log how many rows were dropped and why.

    The arguments are those of `read_preferences`.
    """
    return as_dataset(read_preferences(source, **options)[0])


def read_preferences(
    source: str | os.PathLike,
    *,
    stakeholder: str | None = None,
    columns: Columns | Mapping[str, Any] | None = None,
    style: str | None = None,
    split: str = "train",
    data_root: str | os.PathLike | None = None,
    group_column: str | None = None,
) -> tuple[list[Row], Counter[str]]:
    """The usable pairs of `source`, each with its labels under `preferences`, and the dropped ones counted by reason.

    Args:
        source: A file, a folder of files, a known name such as `hh-rlhf/helpful-base` or `webgpt`, or any other data
            set on the hub.
        stakeholder: Whose preferences these are, for a source with the labels of one stakeholder.
        columns: Where the texts and labels are. TRL's columns and the known data sets' are recognised without it.
        style: `plain` keeps texts as they are, `dialogue` writes them like HH-RLHF, and `chat` as lists of messages.
            By default the known data sets get `dialogue`, and others `plain`.
        split: The part of a folder or hub data set to read, or `all`.
        data_root: A folder in which `source` is looked up instead, known names included.
        group_column: A column to keep as `group`, whichever `columns` apply.
    """
    columns = checked_options(columns, style)
    rows, dropped = [], Counter[str]()
    for folder, records in tables(source, split, data_root):
        for row in _pairs(records, columns, style, group_column, dropped):
            if (owner := hh_stakeholder(folder)) and DEFAULT_STAKEHOLDER in row["preferences"]:
                row["preferences"] = {owner: 1.0}
            rows.append(row)
    if dropped["empty prompt"] > len(rows):
        raise ValueError(f"Most rows of {source} have no prompt. Name its column `prompt`, or give it in `columns`.")
    if not rows:
        raise ValueError(
            f"{source} has no usable pair" + (f": dropped {describe_counts(dropped)}." if dropped else ".")
        )

    spell_alike(rows)
    names = names_in(rows)
    if len(names) > 1 and stakeholder is not None:
        raise ValueError(f"`stakeholder` names a source's only stakeholder, but {source} has {names}.")
    if len(names) > 1 and DEFAULT_STAKEHOLDER in names:
        raise ValueError(f"Some rows of {source} name no stakeholder, while others do: {names}.")
    if stakeholder is not None:
        for row in rows:
            row["preferences"] = {clean_name(stakeholder): row["preferences"][names[0]]}
    if dropped:
        logger.warning("%s: kept %d pairs and dropped %s.", source, len(rows), describe_counts(dropped))
    return rows, dropped


def as_dataset(rows: list[Row]) -> datasets.Dataset:
    """Rows as a data set in the simplest shape that holds their labels: none, `stakeholder`, or `preferences`."""
    names, labels = names_in(rows), [row["preferences"] for row in rows]
    table: dict[str, list] = {}
    if any(list(label.values()) != [1.0] for label in labels):
        table["preferences"] = [{name: label.get(name) for name in names} for label in labels]
    elif names != [DEFAULT_STAKEHOLDER]:
        table["stakeholder"] = [name for label in labels for name in label]
    return as_table([{key: value for key, value in row.items() if key != "preferences"} for row in rows], **table)


def as_table(rows: list[Row], **more_columns: list) -> datasets.Dataset:
    if len({type(row[column]) for row in rows for column in ("prompt", "chosen", "rejected") if column in row}) > 1:
        raise ValueError("The data mixes plain text and lists of messages. Set `style` to `chat` or `dialogue`.")
    columns = {column: [row.get(column) for row in rows] for column in dict.fromkeys(chain.from_iterable(rows))}
    if "chat_template_kwargs" in columns:
        columns["chat_template_kwargs"] = [options or {} for options in columns["chat_template_kwargs"]]
    return datasets.Dataset.from_dict(columns | more_columns)


def checked_options(columns: Columns | Mapping[str, Any] | None, style: str | None) -> Columns | None:
    if style is not None:
        check_choice("style", style, STYLES)
    if columns is None or isinstance(columns, Columns):
        return columns
    check_keys("columns", columns, [option.name for option in fields(Columns)])
    return Columns(**columns)


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} ({reason})" for reason, count in counts.items())


def layout_of(record: Any, columns: Columns | None, style: str | None, group: str | None) -> tuple[Columns, str]:
    """The columns and the style in which to read a table with this `record`."""
    published = published_columns(record)
    columns = columns or published or Columns()
    return replace(columns, group=group) if group else columns, style or ("dialogue" if published else "plain")


def _pairs(
    records: Records, columns: Columns | None, style: str | None, group: str | None, dropped: Counter[str]
) -> Iterator[Row]:
    if (first := next(records, None)) is None:
        return
    columns, style = layout_of(first[1], columns, style, group)
    records = chain([first], records)
    names: set[str] = set()

    def pair(record: Any) -> Row:
        row = columns.pair(record)
        if len(own := set(map(folded, row["preferences"]))) < len(row["preferences"]):
            raise ValueError(f"Two of {list(row['preferences'])} differ only in letter case.")
        names.update(own)
        check_stakeholder_count(len(names))
        return row

    pairs = _rated_pairs(records, columns, dropped) if columns.ratings else at_each(records, pair)
    for row in pairs:
        if reason := _flaw(row):
            dropped[reason] += 1
        else:
            yield restyle(row, style)


def _rated_pairs(records: Records, columns: Columns, dropped: Counter[str]) -> Iterator[Row]:
    by_prompt = defaultdict[str, list](list)

    def with_room(record: Any) -> tuple[list, Any]:
        rated = columns.rated_reply(record)
        if len(replies := by_prompt[json.dumps(rated[0])]) == MAX_REPLIES_TO_A_PROMPT:
            raise ValueError(f"Its prompt has more than {MAX_REPLIES_TO_A_PROMPT:,} rated replies, which is the limit.")
        return replies, rated

    for replies, rated in at_each(records, with_room):
        replies.append(rated)
    for replies in by_prompt.values():
        if len(replies) == 1:
            dropped["only reply to its prompt"] += 1
        for (prompt, chosen, first), (_, rejected, second) in combinations(replies, 2):
            labels = {name: label for name in first if (label := compare(first[name], second[name])) is not None}
            yield prompt | {"chosen": chosen, "rejected": rejected, "preferences": labels}


def _flaw(row: Row) -> str | None:
    if is_blank(row["chosen"]) or is_blank(row["rejected"]):
        return "empty reply"
    if row["chosen"] == row["rejected"]:
        return "identical replies"
    if is_blank(row["prompt"]):
        return "empty prompt"
    if isinstance(row["prompt"], str) and HUMAN in row["prompt"] and HUMAN in f"{row['chosen']}{row['rejected']}":
        return "dialogues differ before the last turn"
    return None if row["preferences"] else "no opinion"
