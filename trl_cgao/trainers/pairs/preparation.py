"""From a data set of preference pairs to one of tokens that fit."""

from collections import Counter
from typing import Any

from datasets import Dataset, IterableDataset
from trl.trainer.utils import global_then_local_main_first

from ...data.rows import LABEL_COLUMNS, TEMPLATE_COLUMNS, Row, labels_of, separate_prompt
from ...data.splits import prompt_hash
from ...data.tokens import ROWS_AT_ONCE, RowTokenizer, Tokens, Unusable, UsableRows, rows_of
from ...records import digest
from .labels import PROMPT_HASH

type Pairs = Dataset | IterableDataset
Batch = dict[str, list]

SIDES = ("chosen", "rejected")
_DROP_REASON, _IS_CUT = "reason_to_drop", "is_cut"
# TRL's `RewardTrainer` takes tokens under either pair of names.
TOKEN_COLUMNS = ("chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids")


def with_prompts(dataset: Pairs) -> Pairs:
    """TRL's own extraction of a prompt cuts in the middle of a word when two replies start with the same letter."""
    first = next(iter(dataset))
    if "prompt" in first or "chosen" not in first:
        return dataset
    return dataset.map(separate_prompt, input_columns=list(SIDES))


def tokenize_pairs(
    dataset: Pairs,
    tokenizer: RowTokenizer,
    max_length: int | None,
    joined: bool = False,
    keep_end: bool = False,
    processes: int | None = None,
) -> UsableRows:
    """Adds `prompt_ids`, `chosen_ids` and `rejected_ids`, as TRL's `DPOTrainer` does.

    Args:
        max_length: The limit for the prompt and one reply together.
        joined: As for TRL's `RewardTrainer`, put the prompt at the start of `chosen_ids` and of `rejected_ids`. Rows
            that have those already are only cut.
        keep_end: Leave the cut to TRL's collator, which keeps a row's last tokens.
        processes: How many processes tokenise a data set that is not streamed.
    """
    arguments = {"tokenizer": tokenizer, "max_length": max_length, "joined": joined, "keep_end": keep_end}
    with global_then_local_main_first():
        dataset = with_prompts(dataset)
        options: dict[str, Any] = {"num_proc": processes} if isinstance(dataset, Dataset) else {}
        if options and (fingerprint := tokenizer.fingerprint()):
            # `datasets` would take half a second to pickle the vocabulary for its cache key.
            options["new_fingerprint"] = digest([dataset._fingerprint, arguments | {"tokenizer": fingerprint}])[:32]
        dataset = dataset.map(_tokenize, batched=True, batch_size=ROWS_AT_ONCE, fn_kwargs=arguments, **options)
    if isinstance(dataset, IterableDataset):
        usable = dataset.filter(lambda reason: not reason, input_columns=_DROP_REASON)
        if "prompt" in next(iter(usable), {}):
            usable = usable.map(lambda row: {PROMPT_HASH: prompt_hash(row)})
        return UsableRows(usable.remove_columns([_DROP_REASON, _IS_CUT]), Counter(), 0)
    reasons, is_cut = dataset[_DROP_REASON][:], dataset[_IS_CUT][:]
    rows = [row for row, reason in enumerate(reasons) if not reason]
    usable = dataset.remove_columns([_DROP_REASON, _IS_CUT]).select(rows)
    return UsableRows(usable, Counter(filter(None, reasons)), sum(is_cut[row] for row in rows))


def _tokenize(batch: Batch, tokenizer: RowTokenizer, max_length: int | None, joined: bool, keep_end: bool) -> Batch:
    ids = [name for name in TOKEN_COLUMNS if joined and name in batch][:2]
    columns = [name for name in (*(ids or ["prompt", *SIDES]), *TEMPLATE_COLUMNS, *LABEL_COLUMNS) if name in batch]
    rows = rows_of({name: batch[name] for name in columns})
    if ids:
        encoded: list[Tokens | Unusable] = [_from_ids(row[ids[0]], row[ids[1]], tokenizer, max_length) for row in rows]
    elif keep_end:
        ends = [row | {part: tokenizer.text_end(row[part], max_length) for part in ("prompt", *SIDES)} for row in rows]
        encoded = tokenizer.encode_rows(ends, SIDES, None)
    else:
        encoded = tokenizer.encode_rows(rows, SIDES, max_length)
    results = [_columns(row, tokens, joined) for row, tokens in zip(rows, encoded, strict=True)]
    return {name: [result[name] for result in results] for name in results[0]}


def _from_ids(chosen: Any, rejected: Any, tokenizer: RowTokenizer, max_length: int | None) -> Tokens:
    prompt, *replies = separate_prompt(list(chosen), list(rejected)).values()
    tokens = Tokens(prompt, replies)
    return tokens if max_length is None else tokenizer.cut_tokens(tokens, max_length)


def _columns(row: Row, tokens: Tokens | Unusable, joined: bool) -> Row:
    # A row that is to be dropped still needs tokens, so that its columns have a type.
    prompt, (chosen, rejected), is_cut = Tokens([0], [[0], [0]]) if isinstance(tokens, Unusable) else tokens
    if isinstance(tokens, Unusable):
        reason = tokens.reason
    elif chosen == rejected:
        were_equal = not is_cut or ("chosen" in row and row["chosen"] == row["rejected"])
        reason = "identical replies" if were_equal else "identical after truncation"
    else:
        reason = "" if labels_of(row) else "no opinion"
    if joined:
        return {
            "chosen_ids": prompt + chosen,
            "rejected_ids": prompt + rejected,
            _DROP_REASON: reason,
            _IS_CUT: is_cut,
        }
    return {
        "prompt_ids": prompt,
        "chosen_ids": chosen,
        "rejected_ids": rejected,
        _DROP_REASON: reason,
        _IS_CUT: is_cut,
    }
