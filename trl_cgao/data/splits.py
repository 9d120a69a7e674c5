"""Training, validation and test splits that have no prompt in common."""

import hashlib
import json

import datasets
import numpy as np

from .rows import Row, separate_prompt
from .styles import restyle

_HASH_RANGE = 2**48


def split_by_prompt(
    dataset: datasets.Dataset, validation: float = 0.05, test: float = 0.05, seed: int = 0
) -> datasets.DatasetDict:
    """Split a data set into training, validation and test rows, so that no prompt is in two splits.

    A prompt's split depends only on its words and on `seed`. It is therefore the same in every source, style and run,
    and adding rows later does not move the earlier ones.

    Args:
        dataset: Preference pairs or prompts.
        validation: The approximate fraction of the prompts that goes to the validation split. Raising it makes
            validation metrics less noisy, and leaves less to train on.
        test: The approximate fraction of the prompts that goes to the test split. Raising it narrows the intervals of
            the final results, and leaves less to train on. It also changes which prompts are in the validation split.
        seed: Another seed gives another split. Use the same one in all stages of a pipeline.

    Returns:
        A `DatasetDict` with the splits `train`, `validation` and `test`.

    Example:

    ```python
    from datasets import Dataset

    from trl_cgao import split_by_prompt

    dataset = Dataset.from_dict({"prompt": [f"What is {n} squared?" for n in range(1000)]})
    print(split_by_prompt(dataset, validation=0.1, test=0.1).num_rows)  # about 800, 100 and 100
    ```
    """
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"`validation` and `test` must be at least 0 and sum to less than 1, got {validation} and {test}."
        )
    positions = np.array(prompt_hashes(dataset, seed)) / _HASH_RANGE
    parts = np.digitize(positions, [test, test + validation])
    names = {"train": 2, "validation": 1, "test": 0}
    return datasets.DatasetDict({name: dataset.select(np.flatnonzero(parts == part)) for name, part in names.items()})


def prompt_lot(row: Row, seed: int | str) -> float:
    """A pseudo-random number in [0, 1) that is the same for all rows with the same prompt."""
    return prompt_hash(row, seed) / _HASH_RANGE


def prompt_hashes(dataset: datasets.Dataset, seed: int | str = 0) -> list[int]:
    """The `prompt_hash` of each row."""
    if "prompt" in dataset.column_names and None not in (prompts := dataset["prompt"][:]):
        return [prompt_hash({"prompt": prompt}, seed) for prompt in prompts]
    return [prompt_hash(row, seed) for row in dataset]


def prompt_hash(row: Row, seed: int | str = 0) -> int:
    """A hash of the words of a row's prompt. It ignores letter case, white space and the style of the row."""
    if row.get("prompt") is None:
        row = separate_prompt(row["chosen"], row["rejected"])
    turns = restyle({"prompt": row["prompt"]}, "chat")["prompt"]
    words = [str(turn.get("content")).casefold().split() for turn in turns]
    return int.from_bytes(hashlib.blake2b(json.dumps([seed, words]).encode(), digest_size=6).digest())
