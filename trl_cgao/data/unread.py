"""The rule for columns that nothing reads: a row is refused if it lacks something that one of them may hold.

Each check takes `unread`, which maps those columns to the row's cells. `Remedies` are the fixes that its error message
suggests.
"""

from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, NamedTuple

from ..checks import is_number
from ..names import folded
from .rows import ASSISTANT, Text, is_empty


class Remedies(NamedTuple):
    """Message templates that say how to have a `{column}` read as a `{role}`, and how to leave out `{columns}`."""

    read: str
    leave_out: str


IN_A_FILE = Remedies(
    "rename it `{role}` or name it in `columns`, as in `--data '{{source: SOURCE, columns: {{{role}: {column}}}}}'`",
    "leave it out with `ignore_columns: {columns}`",
)
IN_A_DATASET = Remedies(
    "use `dataset.rename_column({column!r}, {role!r})`", "leave it out with `dataset.remove_columns({columns})`"
)


def is_guessed_prompt(common_start: Text) -> bool:
    """Whether the common start of two replies is only a guess at their prompt, since they are not whole dialogues."""
    return not common_start or (isinstance(common_start, str) and not common_start.endswith(ASSISTANT))


def check_prompt_is_not_unread(unread: Mapping[str, Any], common_start: Text, remedies: Remedies) -> None:
    """Refuse a row without `prompt` if an unread column may hold it. Both its replies begin with `common_start`."""
    if not is_guessed_prompt(common_start):
        return
    if columns := [column for column, value in unread.items() if _has_other_text(value, str(common_start))]:
        raise ValueError(
            f"The replies have no prompt: there is no column `prompt`, and nothing reads {quoted(columns)}. "
            + _offer("the prompt", "prompt", columns, remedies)
        )


def check_labels_are_not_unread(unread: Mapping[str, Any], roles: Collection[str], remedies: Remedies) -> None:
    """Refuse a column that looks like one of the `roles`, `stakeholder` and `preferences`, which the row lacks.

    Such a row is valid without it, but would count for the wrong stakeholder or the wrong reply.
    """
    for column, value in unread.items():
        for role in roles:
            if _is_spelled_like(column, role) or (role == "preferences" and _maps_names_to_probabilities(value)):
                raise ValueError(
                    f"Nothing reads the column `{column}`, which looks like `{role}`. "
                    + _offer("the labels" if role == "preferences" else "the stakeholders", role, [column], remedies)
                )


def check_stakeholder_is_not_unread(unread: Mapping[str, Any]) -> None:
    """Refuse a file's row that names no stakeholder if any unread column has content."""
    if not all(map(is_empty, unread.values())):
        raise ValueError(
            f"No stakeholder is named, and nothing reads {quoted(unread)}. If that holds the stakeholders or their "
            "labels, name it in `columns`, as in `--data '{source: SOURCE, columns: {stakeholder: COLUMN}}'`. "
            "If all rows are one stakeholder's, "
            'give it any name: `load_preferences(source, stakeholder="everyone")` in Python, or '
            "`--data '{source: SOURCE, stakeholder: everyone}'` in a command."
        )


def quoted(columns: Collection[str]) -> str:
    return ("the column " if len(columns) == 1 else "the columns ") + ", ".join(f"`{repr(c)[1:-1]}`" for c in columns)


def _offer(content: str, role: str, columns: list[str], remedies: Remedies) -> str:
    read, leave_out = (remedy.format(role=role, column=columns[0], columns=columns) for remedy in remedies)
    return f"If that holds {content}, {read}. If not, {leave_out}."


def _has_other_text(value: Any, known: str) -> bool:
    """Whether a cell has text, however deep in it, that is not part of `known`."""
    if isinstance(value, list | Mapping):
        return any(_has_other_text(part, known) for part in (value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and value.strip() not in known


@lru_cache(1024)
def _is_spelled_like(column: str, role: str) -> bool:
    name = folded(column).partition(".")[0]
    # The first letter tells `reference`, which is a common column, from `preferences`.
    return name[:1] == role[0] and SequenceMatcher(None, name, role).ratio() >= 0.75


def _maps_names_to_probabilities(value: Any) -> bool:
    labels = [label for label in value.values() if label is not None] if isinstance(value, dict) else []
    return bool(labels) and all(is_number(label) and 0 <= label <= 1 for label in labels)
