"""Stakeholders' labels on preference pairs, from a data set to a batch."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from ...data.columns import Columns
from ...data.names import check_no_stray_name, close_spelling
from ...data.rows import DEFAULT_STAKEHOLDER, LABEL_COLUMNS, TRL_COLUMN_ENDINGS, labels_of, separate_prompt
from ...data.splits import label_rows
from ...data.unread import IN_A_DATASET, check_labels_are_not_unread, check_prompt_is_not_unread, quoted
from ...stakeholder import Stakeholder, Stakeholders, as_stakeholders

logger = logging.getLogger(__name__)

# In a batch: (pairs, stakeholders), the probability that `chosen` is better, or NaN for no opinion.
LABELS = "stakeholder_labels"
# In a streamed row and its batch: a hash of the prompt, so that the trainer knows which ones it has seen.
PROMPT_HASH = "prompt_hash"
COLLATED_COLUMNS = (*LABEL_COLUMNS, PROMPT_HASH)
# The entries of a batch that are for the loss, and not for the model.
LOSS_INPUTS = (LABELS, PROMPT_HASH, "margin", "completion_mask", "ref_chosen_logps", "ref_rejected_logps")


@dataclass
class LabelCollator:
    """Adds `LABELS` to the batches of another collator, with a column for each of `names`."""

    collator: Callable[[list[dict[str, Any]]], dict[str, Any]]
    names: list[str] = field(default_factory=list)

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        labels = [labels_of(example, owner_of_unlabelled(self.names)) for example in examples]
        check_known({name for row in labels for name in row}, self.names, "a batch")
        matrix = torch.tensor([[row.get(name, math.nan) for name in self.names] for row in labels])
        hashes = (
            {PROMPT_HASH: torch.tensor([row[PROMPT_HASH] for row in examples])} if PROMPT_HASH in examples[0] else {}
        )
        return {**self.collator(examples), LABELS: matrix, **hashes}


def find_stakeholders(given: Stakeholders | None, train_dataset: Any, eval_dataset: Any) -> list[Stakeholder]:
    """The `given` stakeholders checked against the data or, if none are given, those of the training data."""
    if not isinstance(train_dataset, Dataset | IterableDataset):
        error = ValueError if train_dataset is None else TypeError
        raise error(f"`train_dataset` must be a `Dataset` or `IterableDataset`, got {type(train_dataset).__name__}.")
    stakeholders = [] if given is None else as_stakeholders(given)
    names = [stakeholder.name for stakeholder in stakeholders]
    if needs_reward := [own.name for own in stakeholders if own.goal is not None or own.only_if]:
        raise ValueError(f"{needs_reward[0]!r} has `at_least`, `at_most` or `only_if`, which are for PPO and GRPO.")
    if costs := [stakeholder.name for stakeholder in stakeholders if stakeholder.cost]:
        raise ValueError(f"{costs[0]!r} cannot be a `cost` on preference pairs. Swap its labels instead.")
    counts = _check_rows(train_dataset, "train_dataset", names)
    splits = eval_dataset if isinstance(eval_dataset, dict) else {"eval_dataset": eval_dataset}
    held_out = {name: split for name, split in splits.items() if split is not None and split is not train_dataset}
    streamed = isinstance(train_dataset, IterableDataset)
    if given is None:
        if streamed and set(counts) != {DEFAULT_STAKEHOLDER}:
            raise ValueError("A streamed `train_dataset` cannot be searched for names, so list them in `stakeholders`.")
        if not counts:
            raise ValueError("No row of `train_dataset` has a stakeholder's opinion.")
        if DEFAULT_STAKEHOLDER in counts and (unread := _unread_in(next(iter(train_dataset)))):
            logger.warning(
                "`train_dataset` names no stakeholder, so all rows count as one, and nothing reads %s. If that holds "
                "the stakeholders, rename it `stakeholder`.",
                quoted(unread),
            )
        # A stray row can fall in any split.
        everywhere = sum((count_labels(split, name, []) for name, split in held_out.items()), counts.copy())
        del everywhere[DEFAULT_STAKEHOLDER]
        check_no_stray_name(everywhere, "the data")
        names = sorted(counts)
        stakeholders = as_stakeholders(names)
    check_known(counts, names, "`train_dataset`")
    if not streamed:
        check_all_have_rows(counts, names)
    for name, split in held_out.items():
        check_known(_check_rows(split, name, names), names, f"`{name}`")
    return stakeholders


def count_labels(dataset: Dataset | IterableDataset, name: str, names: list[str]) -> Counter[str]:
    """The number of rows on which each stakeholder has an opinion. Of a stream, only the first row is read."""
    rows = dataset.take(1) if isinstance(dataset, IterableDataset) else label_rows(dataset)
    counts = Counter[str]()
    for index, row in enumerate(rows):
        try:
            counts.update(labels_of(row, owner_of_unlabelled(names)).keys())
        except ValueError as error:
            raise ValueError(f"`{name}`, row {index}: {error}") from error
    return counts


def owner_of_unlabelled(names: list[str]) -> str:
    return names[0] if len(names) == 1 else DEFAULT_STAKEHOLDER


def check_known(found: Iterable[str], names: list[str], where: str) -> None:
    if DEFAULT_STAKEHOLDER in (unknown := sorted(set(found) - set(names))):
        raise ValueError(f"The stakeholders are {names}, but {where} has no column `stakeholder` or `preferences`.")
    if unknown:
        hint = f" Is it a misspelling of {meant!r}?" if (meant := close_spelling(unknown[0], names)) else ""
        raise ValueError(f"Unknown stakeholder {unknown[0]!r} in {where}. The stakeholders are {names}.{hint}")


def check_all_have_rows(counts: Counter[str], names: list[str]) -> None:
    if missing := [name for name in names if not counts[name]]:
        raise ValueError(
            f"The stakeholder {missing[0]!r} has no usable row in `train_dataset`, only {list(counts)} do."
        )


def _check_rows(dataset: Dataset | IterableDataset, name: str, names: list[str]) -> Counter[str]:
    if (first := next(iter(dataset), None)) is None:
        raise ValueError(f"`{name}` is empty.")
    columns = {column.removesuffix("_ids").removesuffix("_input") for column in first}
    if missing := [column for column in ("chosen", "rejected") if column not in columns]:
        raise ValueError(f"`{name}` has no column `{missing[0]}`, only {list(first)}.")
    unread = _unread_in(first)
    try:
        if "prompt" not in first and {"chosen", "rejected"} <= first.keys():
            shared_start = separate_prompt(first["chosen"], first["rejected"])["prompt"]
            check_prompt_is_not_unread(unread, shared_start, IN_A_DATASET)
        if "preferences" not in first:
            check_labels_are_not_unread(unread, [role for role in LABEL_COLUMNS if role not in first], IN_A_DATASET)
    except ValueError as error:
        raise ValueError(f"`{name}`: {error}") from error
    return count_labels(dataset, name, names)


def _unread_in(row: dict[str, Any]) -> dict[str, Any]:
    """The cells that neither a trainer nor the evaluation reads. Tokens and log-probabilities are TRL's."""
    read = Columns(group="group").names
    return {
        column: cell for column, cell in row.items() if column not in read and not column.endswith(TRL_COLUMN_ENDINGS)
    }
