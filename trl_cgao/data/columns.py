"""How a table's columns become prompts, replies and stakeholders' preferences."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from ..names import clean_name, folded
from .cells import Cells
from .rows import TEMPLATE_COLUMNS, Row, Text, is_empty, labels_of, name_in, probability, separate_prompt


class RatedReply(NamedTuple):
    """A record with one reply.

    Args:
        context: What two replies need in common to be compared: the prompt, its group and the template's columns.
        reply: The reply that was rated.
        rater: The stakeholder that the record names, if the table has one judgement a row.
        ratings: The rating of each stakeholder who gave one.
    """

    context: Row
    reply: Text
    rater: str
    ratings: dict[str, float]

    def in_group_of(self, other: RatedReply) -> RatedReply:
        """This reply with the context of `other`, and with its spelling of their rater's name."""
        ratings = {other.rater or name: rating for name, rating in self.ratings.items()}
        return RatedReply(other.context, self.reply, other.rater, ratings)


@dataclass(frozen=True)
class Columns:
    """Tells `load_preferences` which columns of a table hold the texts and the labels.

    A dot in a name reaches into a nested record, as in `question.full_text`.

    `probabilities`, `winners`, `scores` and `ratings` each map a stakeholder's name to the column, or columns, with its
    labels. If none of them is given, the labels are read from `stakeholder` or `preferences`. A minus sign before a
    column in `scores` or `ratings` means that lower is better.

    Some tables have one judgement in each row, and name the judge in a `stakeholder` column. For those, give one entry
    of labels under any name. Each label then belongs to the stakeholder that its row names.

    Args:
        prompt: The column with the prompt. If a table has none, its two replies are taken as whole dialogues.
        chosen: The column with the first reply.
        rejected: The column with the second reply.
        reply: The column with the only reply, in a table of `ratings`.
        stakeholder: The column that names who judged the row. If the row has no label, they prefer the first reply.
        preferences: The column that maps each name to the probability that the first reply is better.
        probabilities: For each stakeholder, a column with the probability that the first reply is better.
        winners: For each stakeholder, a column with the better reply: 0 for the first, 1 for the second, 0.5 for a tie.
        scores: For each stakeholder, two columns, with the scores of the first reply and of the second.
        ratings: For each stakeholder, a column with the score of `reply`. Replies to the same prompt are paired.
        group: The column with each row's group, for the parity gap that `evaluate` measures.

    Example:

    ```python
    from trl_cgao.data import Columns

    columns = Columns(prompt="question", chosen="a", rejected="b", scores={"brief": ("-words_a", "-words_b")})
    ```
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
        names = self._label_owners
        if odd := [name for name in names if not isinstance(name, str) or not clean_name(name)]:
            raise ValueError(f"A stakeholder's name must be text, got {odd[0]!r}. Put it in quotes.")
        if any(isinstance(pair, str) or len(pair) != 2 for pair in self.scores.values()):
            raise ValueError(f"`scores` must give two columns for each stakeholder, got {dict(self.scores)}.")
        if len(set(map(folded, names))) < len(names) or 0 < len(self.ratings) < len(names):
            raise ValueError("Give each stakeholder's column once, and use `ratings` without the other kinds.")
        if odd := [column for column in self._label_columns if not isinstance(column, str)]:
            raise ValueError(f"A column's name must be text, got {odd[0]!r}. Put it in quotes.")

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all columns that are read if a table has them, in the form that `Cells.other_than` takes."""
        replies = (self.reply,) if self.ratings else (self.chosen, self.rejected, "margin")
        labels = [column.removeprefix("-") for column in self._label_columns]
        labels = labels or [self.preferences, f"{self.preferences}.*"]
        return self.prompt, *replies, self.stakeholder, *labels, *TEMPLATE_COLUMNS, *filter(None, [self.group])

    def has_replies(self, cells: Cells) -> bool:
        return bool(self.ratings) or (self.chosen in cells and self.rejected in cells)

    def texts(self, cells: Cells) -> Row:
        """The prompt and the two replies."""
        chosen, rejected = cells.text(self.chosen), cells.text(self.rejected)
        if chosen and rejected and type(chosen) is not type(rejected):
            raise ValueError("The two replies must both be text or both be lists of messages.")
        if not self._present("prompt", cells):
            return separate_prompt(chosen, rejected)
        prompt = cells.text(self.prompt)
        is_whole_dialogue = isinstance(chosen, list) and len(chosen) > 1 and chosen[0]["role"] != "assistant"
        # Some chat data sets repeat the prompt as plain text beside two whole dialogues.
        if is_whole_dialogue and isinstance(prompt, str):
            return separate_prompt(chosen, rejected)
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    def labels(self, cells: Cells) -> dict[str, float]:
        """For each stakeholder with an opinion, the probability that the first reply is better."""
        if not self._label_columns:
            row = {"stakeholder": cells[self.stakeholder]} if self._present("stakeholder", cells) else {}
            if flattened := cells.flattened(self.preferences):
                row["preferences"] = flattened
            elif self._present("preferences", cells):
                row["preferences"] = cells[self.preferences]
            return labels_of(row)
        labels = {name: probability(cells[column], f"`{column}`") for name, column in self.probabilities.items()}
        for name, column in self.winners.items():
            second_wins = probability(cells[column], f"`{column}`")
            labels[name] = None if second_wins is None else 1 - second_wins
        for name, (first, second) in self.scores.items():
            labels[name] = compare(cells.score(first), cells.score(second))
        return _by_owner(labels, self._rater(cells))

    def extras(self, cells: Cells) -> Row:
        """The other columns that a trainer or the evaluation reads."""
        extras = {name: _template_cell(cells, name) for name in TEMPLATE_COLUMNS if name in cells}
        if "margin" in cells and not self.ratings:
            extras["margin"] = cells.score("margin") or 0.0
        return extras | self.group_of(cells)

    def group_of(self, cells: Cells) -> Row:
        return {"group": folded(str(cells.text(self.group))) or None} if self.group else {}

    def rated_reply(self, cells: Cells) -> RatedReply:
        context, rater = {"prompt": cells.text(self.prompt)} | self.extras(cells), self._rater(cells)
        ratings = _by_owner({name: cells.score(column) for name, column in self.ratings.items()}, rater)
        return RatedReply(context, cells.text(self.reply), rater, ratings)

    def missing_label_columns(self, cells: Cells) -> list[str]:
        """Which of `stakeholder` and `preferences` this record lacks, where having them would change its meaning."""
        missing = [] if self.stakeholder in cells else ["stakeholder"]
        if self._label_columns:
            return missing
        is_given = self.preferences in cells and not is_empty(cells[self.preferences])
        return [] if is_given or cells.flattened(self.preferences) else [*missing, "preferences"]

    @cached_property
    def _label_owners(self) -> list[str]:
        return [*self.probabilities, *self.winners, *self.scores, *self.ratings]

    @cached_property
    def _label_columns(self) -> list[str]:
        scores = [column for pair in self.scores.values() for column in pair]
        return [*self.probabilities.values(), *self.winners.values(), *scores, *self.ratings.values()]

    def _rater(self, cells: Cells) -> str:
        """The stakeholder whose judgement this record is, or "" if the table has no column that names one."""
        if not self._present("stakeholder", cells):
            return ""
        if len(names := self._label_owners) > 1:
            raise ValueError(
                f"The labels could belong to the stakeholder in the column `{self.stakeholder}`, or to {names}. For "
                "the first, give only one entry of labels in `columns`. For the second, leave the column out with "
                f"`ignore_columns: {[self.stakeholder]}`, and do not name it in `columns`."
            )
        if not (rater := name_in(cells[self.stakeholder])):
            raise ValueError(f"`{self.stakeholder}` is empty.")
        return rater

    def _present(self, role: str, cells: Cells) -> bool:
        """An optional column is read if it is there, or if the user named it."""
        return getattr(self, role) != role or role in cells


def compare(first: float | None, second: float | None) -> float | None:
    """The label for a pair with these scores: 1 if the first is higher, 0 if the second is, and 0.5 for a tie."""
    if first is None or second is None:
        return None
    return 0.5 if first == second else 1.0 if first > second else 0.0


def _by_owner(values: dict[str, float | None], rater: str) -> dict[str, float]:
    """Drop the empty labels or ratings, and file the others under `rater` if the row names one."""
    return {rater or clean_name(name): value for name, value in values.items() if value is not None}


def _template_cell(cells: Cells, column: str) -> Any:
    """Read `tools` or `chat_template_kwargs`, which a CSV file or a spreadsheet can only hold as JSON text.

    TRL parses `tools` itself, so that stays text.
    """
    if not isinstance(value := cells[column], str):
        return value
    if not value.strip():
        return None
    try:
        return value if column == "tools" else json.loads(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"`{column}` must be JSON, got {value!r:.80}.") from error
