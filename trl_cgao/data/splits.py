"""Training, validation and test splits that never share a prompt."""

import hashlib
import json

import datasets
import numpy as np

from .rows import Row, separate_prompt
from .styles import restyle

_HASHES = 2**48


def split_by_prompt(
    dataset: datasets.Dataset, validation: float = 0.05, test: float = 0.05, seed: int = 0
) -> datasets.DatasetDict:
    """Split preference rows into `train`, `validation` and `test`, with about the given fractions of the prompts.

    A prompt's split depends only on its words and on `seed`. So it is the same in every source, style and run, and
    rows that are added later move no others.
    """
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"`validation` and `test` must be at least 0 and sum to less than 1, got {validation} and {test}."
        )
    lots = np.array(prompt_hashes(dataset, seed)) / _HASHES
    parts = np.digitize(lots, [test, test + validation])
    names = {"train": 2, "validation": 1, "test": 0}
    return datasets.DatasetDict({name: dataset.select(np.flatnonzero(parts == part)) for name, part in names.items()})


def prompt_lot(row: Row, seed: int | str) -> float:
    """A number in [0, 1) that looks random, and is the same for rows with the same prompt."""
    return prompt_hash(row, seed) / _HASHES


def prompt_hashes(dataset: datasets.Dataset, seed: int | str = 0) -> list[int]:
    """For each row, a number that stands for its prompt's words."""
    if "prompt" in dataset.column_names and None not in (prompts := dataset["prompt"][:]):
        return [prompt_hash({"prompt": prompt}, seed) for prompt in prompts]
    return [prompt_hash(row, seed) for row in dataset]


def prompt_hash(row: Row, seed: int | str = 0) -> int:
    if row.get("prompt") is None:
        row = separate_prompt(row["chosen"], row["rejected"])
    turns = restyle({"prompt": row["prompt"]}, "chat")["prompt"]
    words = [str(turn.get("content")).casefold().split() for turn in turns]
    return int.from_bytes(hashlib.blake2b(json.dumps([seed, words]).encode(), digest_size=6).digest())
