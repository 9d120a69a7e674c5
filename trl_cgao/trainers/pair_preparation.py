"""The steps that we add before and after TRL tokenises preference pairs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from datasets import Dataset, IterableDataset

from ..data.rows import labels_of, separate_prompt
from ..data.truncation import truncate

Pairs = Dataset | IterableDataset
_FLAW = "reason_to_drop"


def prepare_pairs(
    dataset: Pairs, tokenize: Callable[[Pairs], Pairs], max_length: int | None, bos_token_id: int | None
) -> tuple[Pairs, Counter[str]]:
    """Tokenised pairs that fit `max_length`, and the dropped rows counted by reason (not for a stream).

    Args:
        dataset: Rows with `chosen` and `rejected`, and perhaps `prompt`.
        tokenize: Adds `prompt_ids`, `chosen_ids` and `rejected_ids`.
        max_length: The limit for the prompt and one reply together.
        bos_token_id: A token that stays at the start of a cut prompt.
    """
    if "prompt" not in next(iter(dataset)):
        # TRL's own extraction cuts in the middle of a word when two replies start with the same letter.
        dataset = dataset.map(separate_prompt, input_columns=["chosen", "rejected"])
    dataset = tokenize(dataset).map(_fit, fn_kwargs={"max_length": max_length, "bos_token_id": bos_token_id})
    dropped = Counter(filter(None, dataset[_FLAW])) if isinstance(dataset, Dataset) else Counter()
    return dataset.filter(lambda flaw: not flaw, input_columns=_FLAW).remove_columns(_FLAW), dropped


def _fit(row: dict[str, Any], max_length: int | None, bos_token_id: int | None) -> dict[str, Any]:
    prompt, replies = list(row["prompt_ids"]), [list(row["chosen_ids"]), list(row["rejected_ids"])]
    flaw = "identical replies" if replies[0] == replies[1] else "" if labels_of(row) else "no opinion"
    if max_length is not None:
        prompt, replies = truncate(prompt, replies, max_length, bos_token_id)
        if not flaw and replies[0] == replies[1]:
            flaw = "identical after truncation"
    return {"prompt_ids": prompt, "chosen_ids": replies[0], "rejected_ids": replies[1], _FLAW: flaw}
