"""TRL's `SFTTrainer`, on the same tokens as the stages that follow it."""

import logging
from typing import Any

from datasets import Dataset
from trl import SFTTrainer

from ..checks import InputError
from ..data.load import as_table
from ..data.tokens import NO_ROOM, ROWS_AT_ONCE, RowTokenizer, rows_of
from .adapters import starting_point
from .careful import CarefulTrainer, prompts_in

logger = logging.getLogger(__name__)


class CarefulSFTTrainer(CarefulTrainer, SFTTrainer):
    """For rows with a `prompt` and a `completion`. `args` has a `style` beside TRL's options."""

    def __init__(self, model: Any, args: Any, train_dataset: Dataset, **trl_kwargs: Any) -> None:
        start = starting_point(model, None, args, trl_kwargs)
        given = {"train_dataset": train_dataset, "processing_class": start.processing_class}
        super().__init__(start.model, start.args, **given, **trl_kwargs)
        self._start_from(start)
        # TRL's packing leaves no prompt in the rows.
        self.seen_prompts.trained |= prompts_in(train_dataset)

    def _prepare_dataset(
        self, dataset: Dataset, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Dataset:
        tokenizer = RowTokenizer(processing_class, args.style)
        if dataset_name == "train":
            self.row_format = tokenizer.format_of(dataset)
        # Only TRL's own tokenising marks the assistant's turns.
        if args.assistant_only_loss:
            dataset = as_table(list(map(tokenizer.styled, dataset)))
        else:
            dataset = _tokenized(dataset, dataset_name, tokenizer, args.max_length)
        return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)


def _tokenized(dataset: Dataset, name: str, tokenizer: RowTokenizer, max_length: int | None) -> Dataset:
    def tokenize(batch: dict[str, list]) -> dict[str, list]:
        usable = list(filter(None, tokenizer.encode_rows(rows_of(batch), ["completion"], max_length)))
        return {
            "input_ids": [prompt + reply for prompt, (reply,), _ in usable],
            "completion_mask": [[0] * len(prompt) + [1] * len(reply) for prompt, (reply,), _ in usable],
            "is_cut": [tokens.is_cut for tokens in usable],
        }

    tokenized = dataset.map(tokenize, batched=True, batch_size=ROWS_AT_ONCE, remove_columns=dataset.column_names)
    if not len(tokenized):
        raise InputError(f"No row of the {name} data is usable: {NO_ROOM}.")
    if dropped := len(dataset) - len(tokenized):
        logger.warning("Dropped from the %s data: %d (%s).", name, dropped, NO_ROOM)
    if cut := sum(tokenized["is_cut"][:]):
        logger.warning("%d rows of the %s data are cut to fit the length limit.", cut, name)
    return tokenized.remove_columns("is_cut")
