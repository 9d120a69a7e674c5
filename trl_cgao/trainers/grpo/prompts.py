"""The prompts of PPO and GRPO. All are checked before the first rollout, so that none stops a run under way."""

from collections import Counter
from typing import Any

from datasets import Dataset, IterableDataset

from ...checks import InputError
from ...data.rows import Row
from ...data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, Unusable, UsableRows, count_unfit, rows_of


def check_prompts(dataset: Any, per_rollout: int) -> None:
    """What can be refused before any model loads."""
    if isinstance(dataset, Dataset) and len(dataset) < per_rollout:
        raise ValueError(f"`train_dataset` has {len(dataset)} prompts, and one rollout needs {per_rollout}.")
    if isinstance(dataset, Dataset | IterableDataset) and "prompt" not in (columns := list(next(iter(dataset), ()))):
        raise ValueError(f"`train_dataset` must have rows with a column `prompt`, got the columns {columns}.")


class PromptEncoder:
    """Tokenises prompts, and cuts them to `max_prompt_length` or to what leaves the model room to reply."""

    def __init__(self, processing_class: Any, model: Any, args: Any) -> None:
        self.tokenizer = RowTokenizer(processing_class, args.style, args.chat_template_kwargs or {})
        self.max_length, reply_length = args.max_prompt_length, args.max_completion_length
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions is not None and reply_length is not None:
            if reply_length >= positions:
                raise ValueError(f"Replies of {reply_length} tokens fill all the model's {positions} positions.")
            self.max_length = min(positions - reply_length, self.max_length or positions)

    def encode(self, rows: list[Row]) -> list[list[int]]:
        """The tokens of rows that `usable_rows` has kept."""
        return [own.prompt for own in self._try_encoding(rows) if isinstance(own, Tokens)]

    def usable_rows(self, dataset: Dataset | IterableDataset) -> UsableRows:
        if isinstance(dataset, IterableDataset):
            return UsableRows(dataset.filter(lambda row: bool(self.encode([row]))), Counter(), 0)
        # The tokens themselves are not kept, since a run may use only a few of the prompts.
        outcomes = [
            own._replace(prompt=[]) if isinstance(own, Tokens) else own
            for batch in dataset.iter(ROWS_AT_ONCE)
            for own in self._try_encoding(rows_of(batch))
        ]
        dropped, cut = count_unfit(outcomes)
        kept = [row for row, own in enumerate(outcomes) if isinstance(own, Tokens)]
        return UsableRows(dataset.select(kept) if dropped else dataset, dropped, cut)

    def _try_encoding(self, rows: list[Row]) -> list[Tokens | Unusable]:
        turns = (turn for row in rows if not isinstance(row["prompt"], str) for turn in row["prompt"])
        parts = (part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"])
        has_images = any(row.get("image") or row.get("images") for row in rows)
        if has_images or any(part.get("type") != "text" for part in parts):
            raise InputError("Prompts with images are not supported.")
        if not all(row["prompt"] for row in rows):
            raise InputError("A prompt is empty.")
        return self.tokenizer.encode_rows(rows, (), self.max_length)
