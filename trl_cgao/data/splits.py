"""Training, validation and test splits that have no prompt in common."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator

import datasets
import numpy as np

from ..intervals import FEWEST_PROMPTS
from .rows import DEFAULT_STAKEHOLDER, IMAGE_COLUMNS, LABEL_COLUMNS, Row, fingerprint, labels_of, separate_prompt
from .styles import restyle

logger = logging.getLogger(__name__)

_HASH_RANGE = 2**48
_TEST, _VALIDATION, _TRAIN = range(3)
# A held-out split gets this many prompts of each stakeholder, unless that is more than such a part of them all.
_ENOUGH_PROMPTS, _LARGEST_PART = 20, 0.2
# Fewer are not worth taking from training. A test split needs an interval, and validation only a rough gain.
_FEWEST_USEFUL = {_TEST: FEWEST_PROMPTS, _VALIDATION: 5}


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
    return _select(dataset, _parts(np.array(prompt_hashes(dataset, seed)), validation, test))


def split_pairs(pairs: datasets.Dataset, validation: float, test: float, seed: int = 0) -> datasets.DatasetDict:
    """Split as `split_by_prompt` does, and then hold out more prompts of each stakeholder that has too few."""
    hashes = np.array(prompt_hashes(pairs, seed))
    prompts = np.unique(hashes)
    parts = _parts(prompts, validation, test)
    by_stakeholder = [np.searchsorted(prompts, sorted(own)) for own in _prompts_by_stakeholder(pairs, hashes).values()]
    # Holding out others' prompts must leave everyone one to train on.
    is_movable = ~np.isin(np.arange(len(prompts)), [own[-1] for own in by_stakeholder])
    # The two splits grow from opposite ends, so that the test split does not depend on the size of the other.
    for part, fraction, order in [(_TEST, test, -1), (_VALIDATION, validation, 1)]:
        for own in sorted(by_stakeholder, key=list) if fraction else []:
            wanted = min(_ENOUGH_PROMPTS, int(_LARGEST_PART * len(own)))
            missing = wanted - (parts[own] == part).sum() if wanted >= _FEWEST_USEFUL[part] else 0
            parts[own[(parts[own] > part) & is_movable[own]][::order][: max(0, missing)]] = part
    return _select(pairs, parts[np.searchsorted(prompts, hashes)])


def warn_of_too_few(pairs: datasets.Dataset, names: list[str], where: str) -> None:
    """Name the stakeholders whose prompts in some held-out `pairs` are too few for an interval."""
    prompts = _prompts_by_stakeholder(pairs, np.array(prompt_hashes(pairs)))
    counts = {name: len(prompts[name] or prompts[DEFAULT_STAKEHOLDER]) for name in names}
    if few := [f"{name} ({count})" for name, count in counts.items() if count < FEWEST_PROMPTS]:
        logger.warning(
            "Too few prompts in %s to tell a gain from noise: %s. A stakeholder needs %d there, so add data.",
            *(where, ", ".join(few), FEWEST_PROMPTS),
        )


def label_rows(pairs: datasets.Dataset) -> Iterator[Row]:
    """Each row with only its `LABEL_COLUMNS`."""
    if not (columns := [column for column in LABEL_COLUMNS if column in pairs.column_names]):
        return iter([{}] * len(pairs))
    # A part at a time, since a row has a label or a null for each of perhaps hundreds of stakeholders.
    return (row for part in pairs.select_columns(columns).with_format("arrow").iter(1000) for row in part.to_pylist())


def _prompts_by_stakeholder(pairs: datasets.Dataset, hashes: np.ndarray) -> dict[str, set[int]]:
    prompts = defaultdict(set)
    for key, labels in zip(hashes.tolist(), map(labels_of, label_rows(pairs)), strict=True):
        for name in labels:
            prompts[name].add(key)
    return prompts


def _parts(hashes: np.ndarray, validation: float, test: float) -> np.ndarray:
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"`validation` and `test` must be at least 0 and sum to less than 1, got {validation} and {test}."
        )
    return np.digitize(hashes / _HASH_RANGE, [test, test + validation])


def _select(dataset: datasets.Dataset, parts: np.ndarray) -> datasets.DatasetDict:
    names = {"train": _TRAIN, "validation": _VALIDATION, "test": _TEST}
    return datasets.DatasetDict({name: dataset.select(np.flatnonzero(parts == part)) for name, part in names.items()})


def prompt_lot(row: Row, seed: int | str) -> float:
    """A pseudo-random number in [0, 1) that is the same for all rows with the same prompt."""
    return prompt_hash(row, seed) / _HASH_RANGE


def prompt_hashes(dataset: datasets.Dataset, seed: int | str = 0) -> list[int]:
    """The `prompt_hash` of each row."""
    is_text = not set(IMAGE_COLUMNS) & set(dataset.column_names)
    if is_text and "prompt" in dataset.column_names and None not in (prompts := dataset["prompt"][:]):
        return [prompt_hash({"prompt": prompt}, seed) for prompt in prompts]
    return [prompt_hash(row, seed) for row in dataset]


def prompt_hash(row: Row, seed: int | str = 0) -> int:
    """A hash of the words and the images of a row's prompt. It ignores letter case, white space and the row's style."""
    if row.get("prompt") is None:
        row = separate_prompt(row["chosen"], row["rejected"])
    turns = restyle({"prompt": row["prompt"]}, "chat")["prompt"]
    words = [str(turn.get("content")).casefold().split() for turn in turns]
    images = [fingerprint(image) for image in row.get("images") or filter(None, [row.get("image")])]
    return int.from_bytes(hashlib.blake2b(json.dumps([seed, words, *images]).encode(), digest_size=6).digest())
