"""Reading the records of one table, while keeping track of the columns that nothing reads."""

from dataclasses import dataclass
from typing import Any

from ..limits import check_stakeholder_count
from ..names import folded
from .cells import Cells
from .columns import Columns, RatedReply
from .rows import DEFAULT_STAKEHOLDER, Records, Row, is_blank, is_empty
from .unread import (
    IN_A_FILE,
    check_labels_are_not_unread,
    check_prompt_is_not_unread,
    check_stakeholder_is_not_unread,
    is_guessed_prompt,
    quoted,
)


@dataclass
class Table:
    """One file, or one part of a data set on the hub. It turns its records into pairs, rated replies or prompts.

    Args:
        name: What messages call the table.
        records: Its records, each with its place.
        columns: Where its texts and labels are.
        style: The style in which its rows are to be written.
        owner: The stakeholder that its folder's name implies, as for a part of HH-RLHF.
        is_published: Whether it was recognised as a known data set, whose unread columns need no warning.
        user_named_stakeholder: Whether the user has named the table's only stakeholder.

    Attributes:
        unread: The names of the columns that have content but that nothing reads, in the records so far.
    """

    name: str
    records: Records
    columns: Columns
    style: str
    owner: str | None
    is_published: bool
    user_named_stakeholder: bool

    def __post_init__(self) -> None:
        self.unread: dict[str, None] = {}
        self._names: set[str] = set()
        self._kinds_of_prompt: set[str] = set()
        self._rows_by_blank_prompt = {True: 0, False: 0}

    def pair(self, record: Any) -> Row:
        cells = Cells(record)
        unread = self._unread_in(cells)
        row = self._texts(cells, unread)
        labels = self._labels(cells, unread, self.columns.labels(cells))
        return row | {"preferences": labels} | self.columns.extras(cells)

    def rated_reply(self, record: Any) -> RatedReply:
        rated = self.columns.rated_reply(cells := Cells(record))
        self._count_prompt(rated.context)
        self._labels(cells, self._unread_in(cells), rated.ratings)
        return rated

    def prompt(self, record: Any) -> Row:
        """A record's prompt. If the record has no replies, its other columns are kept for the reward functions."""
        cells, columns = Cells(record), self.columns
        if columns.ratings or not columns.has_replies(cells):
            row = self._count_prompt({"prompt": cells.text(columns.prompt)})
            self._unread_in(cells, read=(columns.prompt,))
            if not columns.ratings:
                row |= {name: cell for name, cell in record.items() if folded(name) != "prompt"}
        else:
            row = {"prompt": self._texts(cells, self._unread_in(cells))["prompt"]}
        return row | columns.group_of(cells)

    def check_most_have_prompts(self) -> None:
        """After the last record, refuse a table whose prompts are mostly empty and may be in an unread column."""
        if self._rows_by_blank_prompt[True] > self._rows_by_blank_prompt[False] and self.unread:
            raise ValueError(
                f"Most rows of {self.name} have no prompt. If it is in {quoted(self.unread)}, name that in "
                "`columns`, as in `columns: {prompt: COLUMN}`. If not, delete those rows."
            )

    def _unread_in(self, cells: Cells, read: tuple[str, ...] = ()) -> dict[str, Any]:
        """Note and return the cells outside the columns that are `read`, which by default are all known ones."""
        unread = cells.other_than(read or self.columns.names)
        for column, value in unread.items():
            if column not in self.unread and not is_empty(value):
                self.unread[column] = None
        return unread

    def _count_prompt(self, row: Row) -> Row:
        self._rows_by_blank_prompt[is_blank(row["prompt"])] += 1
        return row

    def _texts(self, cells: Cells, unread: dict[str, Any]) -> Row:
        row = self._count_prompt(self.columns.texts(cells))
        if self.columns.prompt in cells:
            self._kinds_of_prompt.add("given")
        else:
            check_prompt_is_not_unread(unread, row["prompt"], IN_A_FILE)
            if row["prompt"] and is_guessed_prompt(row["prompt"]):
                self._kinds_of_prompt.add("guessed")
        if len(self._kinds_of_prompt) > 1:
            raise ValueError(
                "Of this row and an earlier one, only one has `prompt`. The other's would be the words that its two "
                "replies happen to start with. Give every row its prompt."
            )
        return row

    def _labels(self, cells: Cells, unread: dict[str, Any], labels: dict[str, float]) -> dict[str, float]:
        if unread:
            check_labels_are_not_unread(unread, self.columns.missing_label_columns(cells), IN_A_FILE)
        if DEFAULT_STAKEHOLDER in labels and "stakeholder" in self.columns.missing_label_columns(cells):
            if self.owner:
                return {self.owner: 1.0}
            if not self.user_named_stakeholder:
                check_stakeholder_is_not_unread(unread)
        if len(names := set(map(folded, labels))) < len(labels):
            raise ValueError(f"Two of {list(labels)} differ only in letter case.")
        self._names |= names
        check_stakeholder_count(len(self._names))
        return labels
