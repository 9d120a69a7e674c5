"""From the texts of preference pairs to tokens that fit."""

from collections import Counter
from itertools import compress
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher
from trl import DPOTrainer, RewardTrainer
from trl.trainer.utils import global_then_local_main_first

from ...data.rows import LABEL_COLUMNS, labels_of, separate_prompt
from ...data.truncation import truncate
from ...records import digest

Pairs: TypeAlias = Dataset | IterableDataset
Batch = dict[str, list]

_SIDES = ("chosen", "rejected")
_FLAW = "reason_to_drop"


def with_prompts(dataset: Pairs) -> Pairs:
    """TRL's own extraction of a prompt cuts in the middle of a word when two replies start with the same letter."""
    if "prompt" in next(iter(dataset)):
        return dataset
    return dataset.map(separate_prompt, input_columns=list(_SIDES))


def tokenize_pairs(dataset: Pairs, tokenizer: Any, apart: bool, processes: int | None = None) -> Pairs:
    """Adds `prompt_ids`, `chosen_ids` and `rejected_ids`, as TRL's `DPOTrainer` does.

    Args:
        apart: Tokenise a prompt and a reply each on its own, for an encoder-decoder model.
    """
    with global_then_local_main_first():
        dataset = with_prompts(dataset)
        if _has_plain_texts(dataset, tokenizer):
            return _map(dataset, _tokenize_replies, processes, tokenizer=tokenizer, apart=apart)
    return _tokenized_by(DPOTrainer, dataset, tokenizer, processes)


def tokenize_dialogues(dataset: Pairs, tokenizer: Any, processes: int | None = None) -> Pairs:
    """Adds `chosen_ids` and `rejected_ids`, which start with the prompt, as TRL's `RewardTrainer` does."""
    first = next(iter(dataset))
    if {"chosen_ids", "chosen_input_ids"} & first.keys() or not _has_plain_texts(dataset, tokenizer):
        return _tokenized_by(RewardTrainer, dataset, tokenizer, processes)
    with global_then_local_main_first():
        return _map(dataset, _tokenize_whole, processes, tokenizer=tokenizer)


def fit_pairs(dataset: Pairs, max_length: int | None, tokenizer: Any) -> tuple[Pairs, Counter[str]]:
    """Pairs that fit `max_length`, and the dropped rows counted by reason (not for a stream).

    Args:
        dataset: Rows with `chosen_ids` and `rejected_ids`, which start with the prompt if there is no `prompt_ids`.
        max_length: The limit for the prompt and one reply together.
    """
    dataset = _map(dataset, _fit, None, max_length=max_length, bos_token_id=tokenizer.bos_token_id)
    if isinstance(dataset, IterableDataset):
        return dataset.filter(lambda flaw: not flaw, input_columns=_FLAW).remove_columns(_FLAW), Counter()
    flaws = dataset[_FLAW][:]
    usable = list(compress(range(len(flaws)), (not flaw for flaw in flaws)))
    return dataset.remove_columns(_FLAW).select(usable), Counter(filter(None, flaws))


def _has_plain_texts(dataset: Pairs, tokenizer: Any) -> bool:
    """Those are tokenised in batches, which is several times faster than TRL's row by row."""
    return isinstance(next(iter(dataset))["chosen"], str) and hasattr(tokenizer, "backend_tokenizer")


def _tokenized_by(trainer_class: Any, dataset: Pairs, processor: Any, processes: int | None) -> Pairs:
    # Without a length limit, TRL drops no row.
    args = SimpleNamespace(max_length=None, dataset_num_proc=processes)
    trainer = SimpleNamespace(_tokenizer=getattr(processor, "tokenizer", processor))
    return trainer_class._prepare_dataset(trainer, dataset, processor, args, "the")


def _map(dataset: Pairs, function: Any, processes: int | None, **arguments: Any) -> Pairs:
    options: dict[str, Any] = {"num_proc": processes} if isinstance(dataset, Dataset) else {}
    if options and (tokenizer := arguments.get("tokenizer")) is not None:
        # `datasets` would take half a second to pickle the vocabulary for its cache key.
        settings = tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token, tokenizer.split_special_tokens
        described = arguments | {"tokenizer": settings}
        options["new_fingerprint"] = digest([dataset._fingerprint, Hasher.hash(function), described])[:32]
    return dataset.map(function, batched=True, fn_kwargs=arguments, **options)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # An ordinary call first, which turns off any padding and truncation saved with the tokenizer.
    tokenizer("")
    return [encoding.ids for encoding in tokenizer.backend_tokenizer.encode_batch_fast(texts)]


def _tokenize_whole(batch: Batch, tokenizer: Any) -> Batch:
    eos, prompts = tokenizer.eos_token, batch.get("prompt") or [""] * len(batch["chosen"])
    return {
        f"{side}_ids": _encode(
            tokenizer, [p + r.removesuffix(eos) + eos for p, r in zip(prompts, batch[side], strict=True)]
        )
        for side in _SIDES
    }


def _tokenize_replies(batch: Batch, tokenizer: Any, apart: bool) -> Batch:
    if apart:
        eos, parts = tokenizer.eos_token_id, {part: _encode(tokenizer, batch[part]) for part in ("prompt", *_SIDES)}
        return {f"{part}_ids": [ids + [eos] * (ids[-1:] != [eos]) for ids in own] for part, own in parts.items()}
    prompts = _encode(tokenizer, batch["prompt"])
    whole = _tokenize_whole(batch, tokenizer)
    # Tokens can merge across the end of a prompt, and the reply then starts where they part.
    cuts = [len(commonprefix(texts)) for texts in zip(prompts, *whole.values(), strict=True)]
    replies = {name: [ids[cut:] for ids, cut in zip(own, cuts, strict=True)] for name, own in whole.items()}
    return {"prompt_ids": [ids[:cut] for ids, cut in zip(prompts, cuts, strict=True)]} | replies


def _fit(batch: Batch, max_length: int | None, bos_token_id: int | None) -> Batch:
    columns = [name for name in ("prompt_ids", "chosen_ids", "rejected_ids", *LABEL_COLUMNS) if name in batch]
    rows = (dict(zip(columns, values, strict=True)) for values in zip(*(batch[name] for name in columns), strict=True))
    fitted = [_fit_row(row, max_length, bos_token_id) for row in rows]
    return {name: [row[name] for row in fitted] for name in fitted[0]}


def _fit_row(row: dict[str, Any], max_length: int | None, bos_token_id: int | None) -> dict[str, Any]:
    whole = "prompt_ids" not in row
    if whole:
        prompt, *replies = separate_prompt(list(row["chosen_ids"]), list(row["rejected_ids"])).values()
    else:
        prompt, *replies = (list(row[f"{part}_ids"]) for part in ("prompt", *_SIDES))
    flaw = "identical replies" if replies[0] == replies[1] else "" if labels_of(row) else "no opinion"
    if max_length is not None:
        prompt, replies = truncate(prompt, replies, max_length, bos_token_id)
        if not flaw and replies[0] == replies[1]:
            flaw = "identical after truncation"
    if whole:
        return {"chosen_ids": prompt + replies[0], "rejected_ids": prompt + replies[1], _FLAW: flaw}
    return {"prompt_ids": prompt, "chosen_ids": replies[0], "rejected_ids": replies[1], _FLAW: flaw}
