"""Checking the prompts of PPO and GRPO before the first rollout, so that none stops a run that is under way."""

from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset

from ...checks import InputError
from ...data.rows import Row
from ...data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, rows_of


class FittingPrompts(NamedTuple):
    """The rows whose prompts fit, perhaps after a cut, and how many did not or were cut. A stream's are not counted."""

    rows: Any
    dropped: int
    cut: int


def encode_prompts(tokenizer: RowTokenizer, rows: list[Row], max_length: int | None) -> list[Tokens | None]:
    turns = (turn for row in rows if not isinstance(row["prompt"], str) for turn in row["prompt"])
    parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
    if any(part.get("type") != "text" for part in parts) or any(row.get("image") or row.get("images") for row in rows):
        raise InputError("Prompts with images are not supported.")
    if not all(row["prompt"] for row in rows):
        raise InputError("A prompt is empty.")
    return tokenizer.encode_rows(rows, (), max_length)


def fitting_prompts(
    dataset: Dataset | IterableDataset, tokenizer: RowTokenizer, max_length: int | None
) -> FittingPrompts:
    if isinstance(dataset, IterableDataset):
        return FittingPrompts(dataset.filter(lambda row: all(encode_prompts(tokenizer, [row], max_length))), 0, 0)
    is_cut = [
        tokens and tokens.is_cut
        for batch in dataset.iter(ROWS_AT_ONCE)
        for tokens in encode_prompts(tokenizer, rows_of(batch), max_length)
    ]
    kept = [row for row, cut in enumerate(is_cut) if cut is not None]
    dropped = len(dataset) - len(kept)
    return FittingPrompts(dataset.select(kept) if dropped else dataset, dropped, is_cut.count(True))
