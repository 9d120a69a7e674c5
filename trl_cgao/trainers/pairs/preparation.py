"""The steps that we add before and after TRL tokenises preference pairs."""

import copy
from collections import Counter
from types import SimpleNamespace
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from trl import DPOTrainer

from ...data.rows import labels_of, separate_prompt
from ...data.truncation import truncate

Pairs: TypeAlias = Dataset | IterableDataset
_FLAW = "reason_to_drop"


def with_prompts(dataset: Pairs) -> Pairs:
    """TRL's own extraction of a prompt cuts in the middle of a word when two replies start with the same letter."""
    if "prompt" in next(iter(dataset)):
        return dataset
    return dataset.map(separate_prompt, input_columns=["chosen", "rejected"])


def tokenize_pairs(dataset: Pairs, tokenizer: Any) -> Pairs:
    """`prompt_ids`, `chosen_ids` and `rejected_ids`, as TRL's `DPOTrainer` makes them, without dropping any row."""
    trainer, args = SimpleNamespace(_tokenizer=tokenizer), SimpleNamespace(max_length=None, dataset_num_proc=None)
    return DPOTrainer._prepare_dataset(trainer, dataset, tokenizer, args, "held-out")


def without_length_limit(args: Any) -> Any:
    """A config under which TRL tokenises without dropping long rows."""
    unlimited = copy.copy(args)
    unlimited.max_length = None
    return unlimited


def fit_pairs(dataset: Pairs, max_length: int | None, bos_token_id: int | None) -> tuple[Pairs, Counter[str]]:
    """Pairs that fit `max_length`, and the dropped rows counted by reason (not for a stream).

    Args:
        dataset: Rows with `chosen_ids` and `rejected_ids`, which start with the prompt if there is no `prompt_ids`.
        max_length: The limit for the prompt and one reply together.
        bos_token_id: A token that stays at the start of a cut prompt.
    """
    dataset = dataset.map(_fit, fn_kwargs={"max_length": max_length, "bos_token_id": bos_token_id})
    dropped = Counter(filter(None, dataset[_FLAW])) if isinstance(dataset, Dataset) else Counter()
    return dataset.filter(lambda flaw: not flaw, input_columns=_FLAW).remove_columns(_FLAW), dropped


def _fit(row: dict[str, Any], max_length: int | None, bos_token_id: int | None) -> dict[str, Any]:
    whole = "prompt_ids" not in row
    if whole:
        prompt, *replies = separate_prompt(list(row["chosen_ids"]), list(row["rejected_ids"])).values()
    else:
        prompt, *replies = (list(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected"))
    flaw = "identical replies" if replies[0] == replies[1] else "" if labels_of(row) else "no opinion"
    if max_length is not None:
        prompt, replies = truncate(prompt, replies, max_length, bos_token_id)
        if not flaw and replies[0] == replies[1]:
            flaw = "identical after truncation"
    if whole:
        return {"chosen_ids": prompt + replies[0], "rejected_ids": prompt + replies[1], _FLAW: flaw}
    return {"prompt_ids": prompt, "chosen_ids": replies[0], "rejected_ids": replies[1], _FLAW: flaw}
