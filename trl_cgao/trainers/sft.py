"""TRL's `SFTTrainer`, on the same tokens as the stages that follow it, and as safe to resume."""

from collections import Counter
from typing import Any

from datasets import Dataset, concatenate_datasets

from ..checks import InputError
from ..compat.trainer import SFTHooks
from ..data.load import as_table, describe_counts
from ..data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, count_unfit, log_unfit, rows_of
from .base import BaseTrainer
from .held_out import prompts_in
from .starting_point import StartingPoint


class SFTStageTrainer(BaseTrainer, SFTHooks):
    """What `trl-cgao sft` runs, on rows with a `prompt` and a `completion`. `args` has a `style` too."""

    method, tags = "SFT", ["trl", "sft"]

    def __init__(self, model: str, args: Any, peft_config: Any, quantization_config: Any, **datasets: Dataset) -> None:
        super().__init__(
            StartingPoint(model, args, None, peft_config, quantization_config).load_adapter(), [], **datasets
        )
        # TRL's packing leaves no prompt in the rows.
        self.seen_prompts.trained |= prompts_in(datasets["train_dataset"])

    def tokenize_dataset(self, dataset: Dataset, processing_class: Any, args: Any, split: str) -> Dataset:
        tokenizer = RowTokenizer(processing_class, args.style)
        if split == "train":
            self.row_format = tokenizer.format_of(dataset)
        # Only TRL's own tokenising marks the assistant's turns.
        if args.assistant_only_loss:
            return as_table(list(map(tokenizer.styled, dataset)))
        parts, dropped, cut = [], Counter[str](), 0
        for batch in dataset.iter(ROWS_AT_ONCE):
            encoded = tokenizer.encode_rows(rows_of(batch), ["completion"], args.max_length)
            reasons, shortened = count_unfit(encoded)
            dropped, cut = dropped + reasons, cut + shortened
            if usable := [(own.prompt, own.replies[0]) for own in encoded if isinstance(own, Tokens)]:
                masks = [[0] * len(prompt) + [1] * len(reply) for prompt, reply in usable]
                parts.append(Dataset.from_dict({"input_ids": [p + r for p, r in usable], "completion_mask": masks}))
        if not parts:
            raise InputError(f"The {split} data has no usable row: dropped {describe_counts(dropped)}.")
        log_unfit(split, dropped, cut)
        return concatenate_datasets(parts)
