"""The prompts of PPO and GRPO. All are checked before the first rollout, so that none stops a run under way."""

from collections import Counter
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin

from ...checks import InputError
from ...data.rows import Row, has_images
from ...data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, Unusable, UsableRows, count_unfit, rows_of


def check_prompts(dataset: Any, per_rollout: int, has_tools: bool, has_environments: bool) -> None:
    """What can be refused before any model loads. An environment may write the prompts itself."""
    if isinstance(dataset, Dataset) and len(dataset) < per_rollout:
        raise ValueError(f"`train_dataset` has {len(dataset)} prompts, and one rollout needs {per_rollout}.")
    if not isinstance(dataset, Dataset | IterableDataset):
        return
    first: Row = next(iter(dataset), {})
    if "prompt" not in first and not has_environments:
        raise ValueError(f"`train_dataset` must have rows with a column `prompt`, got the columns {list(first)}.")
    if (has_tools or has_environments) and isinstance(first.get("prompt"), str):
        raise ValueError("With `tools` or an `environment_factory`, each prompt must be a list of messages, not text.")


class PromptEncoder:
    """Tokenises prompts, and cuts them to `max_prompt_length` or to what leaves the model room to reply.

    Prompts with images are left to TRL, and are never cut.

    Args:
        tools: The tools that every prompt shows.
        template: A chat template to use instead of the tokenizer's, as TRL does where tool calls need one.
    """

    def __init__(self, processing_class: Any, model: Any, args: Any, tools: list | None, template: str | None) -> None:
        self.tokenizer = RowTokenizer(processing_class, args.style, args.chat_template_kwargs or {})
        self._tools, self._template = tools, template
        self.max_length, reply_length = args.max_prompt_length, args.max_completion_length
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions is not None and reply_length is not None:
            if reply_length >= positions:
                raise ValueError(f"Replies of {reply_length} tokens fill all the model's {positions} positions.")
            self.max_length = min(positions - reply_length, self.max_length or positions)

    def encode(self, rows: list[Row]) -> list[list[int]]:
        """The tokens of rows that `usable_rows` has kept, or whose prompts an environment has written."""
        encoded = self._try_encoding(rows)
        if unusable := next((own for own in encoded if isinstance(own, Unusable)), None):
            raise InputError(f"A prompt cannot be used: {unusable.reason}.")
        return [own.prompt for own in encoded if isinstance(own, Tokens)]

    def usable_rows(self, dataset: Dataset | IterableDataset) -> UsableRows:
        if isinstance(dataset, IterableDataset):
            return UsableRows(
                dataset.filter(lambda row: isinstance(self._try_encoding([row])[0], Tokens)), Counter(), 0
            )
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
        if not all(row["prompt"] for row in rows):
            raise InputError("A prompt is empty.")
        with_images = list(map(has_images, rows))
        if any(with_images) and not isinstance(self.tokenizer.processor, ProcessorMixin):
            raise InputError("Prompts with images need a vision-language model and its processor.")
        texts = [self._with_tools(row) for row, has in zip(rows, with_images, strict=True) if not has]
        encoded = iter(self.tokenizer.encode_rows(texts, (), self.max_length))
        return [Tokens([], []) if has else next(encoded) for has in with_images]

    def _with_tools(self, row: Row) -> Row:
        if self._template:
            row = row | {
                "chat_template_kwargs": {"chat_template": self._template, **(row.get("chat_template_kwargs") or {})}
            }
        return row | {"tools": self._tools} if self._tools else row
