"""What one preference row means: its prompt, its two replies, and who prefers which."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..names import clean_name

Row = dict[str, Any]
Text = str | list[dict[str, Any]]
# A table's records as they are in its file. Each is paired with its place, such as "line 3", for error messages.
Records = Iterator[tuple[str, Any]]

DEFAULT_STAKEHOLDER = "default"
LABEL_COLUMNS = ["stakeholder", "preferences"]
# The columns of a row that go to the chat template.
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
IMAGE_COLUMNS = ("image", "images")
# TRL keeps tokens and log-probabilities in columns whose names end like this.
TRL_COLUMN_ENDINGS = ("_ids", "_logps")
HUMAN, ASSISTANT = "\n\nHuman:", "\n\nAssistant:"
_WORDS_FOR_NUMBERS = {"true": 1.0, "false": 0.0, "": None, "na": None, "n/a": None, "null": None, "none": None}


def labels_of(row: Mapping[str, Any], default: str = DEFAULT_STAKEHOLDER) -> dict[str, float]:
    """For each stakeholder with an opinion on `row`, the probability that `chosen` is the better reply."""
    name, preferences = name_in(row.get("stakeholder")), row.get("preferences")
    if isinstance(preferences, str):
        preferences = _parse_mapping(preferences)
    if preferences is not None and not isinstance(preferences, Mapping):
        raise ValueError(f"`preferences` must map names to probabilities, got {preferences!r}.")
    labels = {}
    for key, value in (preferences or {}).items():
        if value is None or (label := probability(value, f"The preference of {key!r}")) is None:
            continue
        if not (owner := name_in(key)):
            raise ValueError("One of the `preferences` has no stakeholder's name.")
        if owner in labels:
            raise ValueError(f"The preference of {owner!r} is given twice.")
        labels[owner] = label
    if name:
        if labels:
            raise ValueError("A row must have either `stakeholder` or `preferences`, got both.")
        return {name: 1.0}
    if "preferences" in row:
        return labels
    if "stakeholder" in row:
        raise ValueError("`stakeholder` is empty.")
    return {default: 1.0}


def name_in(cell: Any) -> str:
    """The stakeholder's name that a cell holds, which is empty if it holds none."""
    if is_missing(cell):
        return ""
    if not isinstance(cell, str) and isinstance(cell, list | Mapping):
        raise ValueError(f"`stakeholder` must be one name, got {cell!r}. For several, use `preferences`.")
    return clean_name(str(cell))


def number(value: Any, what: str) -> float | None:
    """Read a cell as a number, or as None if it is empty. An error message calls the cell `what`."""
    if isinstance(value, str):
        value = _WORDS_FOR_NUMBERS.get(value.strip().lower(), value)
    if isinstance(value, str) and not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
        # A comma is taken as a decimal point, unless it could also be a thousands separator.
        value = value.replace(",", ".")
    try:
        result = math.nan if value is None else float(value)
    except TypeError, ValueError:
        result = math.inf
    if math.isinf(result):
        raise ValueError(f"{what} must be a number or empty, got {value!r}.")
    return None if math.isnan(result) else result


def probability(value: Any, what: str) -> float | None:
    result = number(value, what)
    if result is not None and not 0 <= result <= 1:
        raise ValueError(f"{what} must be between 0 and 1, got {value!r}.")
    return result


def common_length(*sequences: Sequence[Any]) -> int:
    """The length of the start that all `sequences` have in common."""
    for index, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return index
    return min(map(len, sequences))


def separate_prompt(chosen: Text, rejected: Text) -> Row:
    """Cut two whole dialogues into their common prompt and their two replies.

    The cut follows the last `Assistant:` marker that they have in common or, in other text, the last whole word.
    """
    if isinstance(chosen, str) and isinstance(rejected, str):
        common_start = chosen[: common_length(chosen, rejected)]
        if ASSISTANT in common_start:
            cut = common_start.rindex(ASSISTANT) + len(ASSISTANT)
        else:
            cut = len(re.sub(r"^\S*\s*", "", common_start[::-1]))
    else:
        cut = common_length(chosen[:-1], rejected[:-1])
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def check_no_repeat(names: list[str], holder: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{holder} {repeated[0]!r} more than once.")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return not cell if isinstance(cell, list | dict) else is_missing(cell)


def is_blank(text: Text | None) -> bool:
    if isinstance(text, list):
        return all(is_empty(turn.get("content")) and not turn.get("tool_calls") for turn in text)
    return not text or not text.strip()


def _parse_mapping(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.strip() else None
    except json.JSONDecodeError:
        return cell


def has_images(row: Row) -> bool:
    """Whether a row has images in a column, or anything but text in its prompt."""
    turns = [] if isinstance(row["prompt"], str) else row["prompt"]
    parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
    return any(map(row.get, IMAGE_COLUMNS)) or any(part.get("type") != "text" for part in parts)


def fingerprint(value: Any) -> str:
    """A text that stands for `value` in every run. An image's own text has its address in memory, and no pixels."""
    return hashlib.blake2b(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)
