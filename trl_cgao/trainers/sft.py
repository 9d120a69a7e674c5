"""TRL's `SFTTrainer`, on the same tokens as the stages that follow it."""

from collections import Counter
from typing import Any

from datasets import Dataset, concatenate_datasets
from trl import SFTTrainer

from ..checks import InputError
from ..data.load import as_table, describe_counts
from ..data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, count_unfit, log_unfit, rows_of
from .adapters import starting_point
from .careful import CarefulTrainer, prompts_in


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
    parts, dropped, cut = [], Counter[str](), 0
    for batch in dataset.iter(ROWS_AT_ONCE):
        encoded = tokenizer.encode_rows(rows_of(batch), ["completion"], max_length)
        reasons, shortened = count_unfit(encoded)
        dropped, cut = dropped + reasons, cut + shortened
        if usable := [(own.prompt, own.replies[0]) for own in encoded if isinstance(own, Tokens)]:
            masks = [[0] * len(prompt) + [1] * len(reply) for prompt, reply in usable]
            parts.append(Dataset.from_dict({"input_ids": [p + r for p, r in usable], "completion_mask": masks}))
    if not parts:
        raise InputError(f"The {name} data has no usable row: dropped {describe_counts(dropped)}.")
    log_unfit(name, dropped, cut)
    return concatenate_datasets(parts)
