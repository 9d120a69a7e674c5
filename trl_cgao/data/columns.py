"""How a table's columns become prompts, replies and stakeholders' preferences."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..limits import MAX_TEXT_LENGTH
from ..names import folded
from .rows import Row, Text, check_prompt_is_not_misnamed, is_missing, labels_of, number, probability, separate_prompt

_WRITTEN_OUT_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]$""", re.DOTALL)
_TRL_EXTRAS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Columns:
    """The names of a table's columns. A dot reaches into a nested record, as in `question.full_text`.

    `probabilities`, `winners`, `scores` and `ratings` map each stakeholder's name to its column, or columns. Without
    any of them, the labels are read from `stakeholder` or `preferences`. A minus sign before a column of `scores` or
    `ratings` means that lower is better.

    Args:
        prompt: The prompt. If the table has no column `prompt`, the two replies are taken as whole dialogues.
        chosen: The first reply.
        rejected: The second reply.
        reply: The only reply, in a table of `ratings`.
        stakeholder: The name of the one who prefers the first reply.
        preferences: A mapping from names to the probability that the first reply is better.
        group: The group that a row belongs to, for the parity gap.
        probabilities: The probability that the first reply is better.
        winners: The better reply: 0 for the first, 1 for the second, 0.5 for a tie.
        scores: Two columns, with the scores of the first and of the second reply.
        ratings: The score of `reply`. Every two replies to one prompt make a pair.
    """

    prompt: str = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"
    reply: str = "response"
    stakeholder: str = "stakeholder"
    preferences: str = "preferences"
    probabilities: Mapping[str, str] = field(default_factory=dict)
    winners: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    ratings: Mapping[str, str] = field(default_factory=dict)
    group: str = ""

    def __post_init__(self) -> None:
        for option in fields(self):
            value, kind = getattr(self, option.name), str if option.type is str else Mapping
            if not isinstance(value, kind):
                rule = "a column's name" if kind is str else "a mapping from stakeholders to columns"
                raise ValueError(f"`{option.name}` must be {rule}, got {value!r}.")
        if odd := [
            name for name in (*self.probabilities, *self.winners, *self.scores, *self.ratings) if name != str(name)
        ]:
            raise ValueError(f"A stakeholder's name must be text, got {odd[0]!r}. Put it in quotes.")
        if any(isinstance(pair, str) or len(pair) != 2 for pair in self.scores.values()):
            raise ValueError(f"`scores` must give two columns for each stakeholder, got {dict(self.scores)}.")
        names = [*self.probabilities, *self.winners, *self.scores]
        if len(set(names)) < len(names) or (names and self.ratings):
            raise ValueError("Give each stakeholder's column once, and use `ratings` without the other kinds.")

    def pair(self, record: Mapping[str, Any]) -> Row:
        """The row that a record with two replies stands for, with its labels under `preferences`."""
        cells = _Cells(record)
        chosen, rejected = cells.text(self.chosen), cells.text(self.rejected)
        if chosen and rejected and type(chosen) is not type(rejected):
            raise ValueError("The two replies must both be text or both be lists of messages.")
        row = {"prompt": cells.text(self.prompt) if self._present("prompt", cells) else None}
        if row["prompt"] is None:
            check_prompt_is_not_misnamed(record, chosen)
        # Some chat data sets repeat the prompt as plain text beside two whole dialogues.
        if row["prompt"] is None or (isinstance(row["prompt"], str) and isinstance(chosen, list) and len(chosen) > 1):
            row = separate_prompt(chosen, rejected)
        else:
            row |= {"chosen": chosen, "rejected": rejected}
        extras = {name: record[name] for name in _TRL_EXTRAS if name in record}
        if "margin" in cells:
            extras["margin"] = cells.score("margin") or 0.0
        return row | {"preferences": self._labels(cells)} | extras | self._group(cells)

    def rated_reply(self, record: Mapping[str, Any]) -> tuple[Row, Text, dict[str, float | None]]:
        """The prompt with its group, the reply and each stakeholder's rating in a record with one reply."""
        cells = _Cells(record)
        ratings = {name: cells.score(column) for name, column in self.ratings.items()}
        return self.prompt_row(record), cells.text(self.reply), ratings

    def prompt_row(self, record: Mapping[str, Any]) -> Row:
        """A record's prompt, beside its other columns if it has no replies."""
        cells = _Cells(record)
        if self.has_replies(record):
            row = {"prompt": cells.text(self.prompt) if self.ratings else self.pair(record)["prompt"]}
        else:
            row = dict(record) | {"prompt": cells.text(self.prompt)}
        return row | self._group(cells)

    def has_replies(self, record: Mapping[str, Any]) -> bool:
        cells = _Cells(record)
        return bool(self.ratings) or (self.chosen in cells and self.rejected in cells)

    def _group(self, cells: "_Cells") -> Row:
        return {"group": folded(str(cells.text(self.group))) or None} if self.group else {}

    def _labels(self, cells: "_Cells") -> dict[str, float]:
        labels = {name: probability(cells[column], f"`{column}`") for name, column in self.probabilities.items()}
        for name, column in self.winners.items():
            second_wins = probability(cells[column], f"`{column}`")
            labels[name] = None if second_wins is None else 1 - second_wins
        for name, (first, second) in self.scores.items():
            labels[name] = compare(cells.score(first), cells.score(second))
        # A table saved from nested records has one column for each name.
        flattened = {
            name.partition(".")[2]: value
            for name, value in cells.record.items()
            if name.strip().casefold().startswith(f"{self.preferences.casefold()}.")
        }
        if labels := labels or flattened:
            return labels_of({"preferences": labels})
        roles = ("stakeholder", "preferences")
        return labels_of({role: cells[getattr(self, role)] for role in roles if self._present(role, cells)})

    def _present(self, role: str, cells: "_Cells") -> bool:
        """An optional column is read if it is there, or if the user named it."""
        return getattr(self, role) != role or role in cells


def compare(first: float | None, second: float | None) -> float | None:
    """The label that two scores imply."""
    if first is None or second is None:
        return None
    return 0.5 if first == second else float(first > second)


class _Cells:
    """A record whose columns are found whatever their letter case and surrounding spaces."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        if not isinstance(record, Mapping):
            raise ValueError(f"A record must map column names to values, got {record!r:.80}.")
        self.record = record
        self.folded = {name.strip().casefold() for name in record}

    def __contains__(self, column: str) -> bool:
        return column.strip().casefold() in self.folded

    def __getitem__(self, column: str) -> Any:
        if column in self.record:
            return self.record[column]
        if column in self:
            alike = [name for name in self.record if name.strip().casefold() == column.strip().casefold()]
            if len(alike) > 1:
                raise ValueError(f"`{column}` could be any of the columns {alike}.")
            return self.record[alike[0]]
        outer, _, inner = column.partition(".")
        if inner and outer in self:
            return _Cells(self[outer])[inner]
        raise ValueError(f"There is no column `{column}`, only {list(self.record)}.")

    def text(self, column: str) -> Text:
        value = self[column]
        if len(str(value)) > MAX_TEXT_LENGTH:
            raise ValueError(f"`{column}` has more than {MAX_TEXT_LENGTH:,} characters, which is the limit.")
        if isinstance(value, list) and all(isinstance(turn, Mapping) and "role" in turn for turn in value):
            return value
        if isinstance(value, list | Mapping):
            raise ValueError(f"`{column}` must be text or a list of messages with roles, got {value!r:.80}.")
        if isinstance(value, str) and _WRITTEN_OUT_MESSAGES.match(value):
            raise ValueError(
                f"`{column}` holds a list of messages written out as text. Save chats as JSONL or Parquet."
            )
        return "" if is_missing(value) else str(value)

    def score(self, column: str) -> float | None:
        value = number(self[column.removeprefix("-")], f"`{column}`")
        return -value if value is not None and column.startswith("-") else value
