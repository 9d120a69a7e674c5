"""Checking the prompts of PPO and GRPO before the first rollout, so that none stops a run that is under way."""

from collections import Counter

from datasets import Dataset, IterableDataset

from ...checks import InputError
from ...data.rows import Row
from ...data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, Unusable, UsableRows, count_unfit, rows_of


def encode_prompts(tokenizer: RowTokenizer, rows: list[Row], max_length: int | None) -> list[Tokens | Unusable]:
    turns = (turn for row in rows if not isinstance(row["prompt"], str) for turn in row["prompt"])
    parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
    if any(part.get("type") != "text" for part in parts) or any(row.get("image") or row.get("images") for row in rows):
        raise InputError("Prompts with images are not supported.")
    if not all(row["prompt"] for row in rows):
        raise InputError("A prompt is empty.")
    return tokenizer.encode_rows(rows, (), max_length)


def fitting_prompts(dataset: Dataset | IterableDataset, tokenizer: RowTokenizer, max_length: int | None) -> UsableRows:
    if isinstance(dataset, IterableDataset):
        usable = dataset.filter(lambda row: isinstance(encode_prompts(tokenizer, [row], max_length)[0], Tokens))
        return UsableRows(usable, Counter(), 0)
    # The tokens themselves are not kept, since a run may use only a few of the prompts.
    outcomes = [
        own._replace(prompt=[]) if isinstance(own, Tokens) else own
        for batch in dataset.iter(ROWS_AT_ONCE)
        for own in encode_prompts(tokenizer, rows_of(batch), max_length)
    ]
    dropped, cut = count_unfit(outcomes)
    kept = [row for row, own in enumerate(outcomes) if isinstance(own, Tokens)]
    return UsableRows(dataset.select(kept) if dropped else dataset, dropped, cut)
