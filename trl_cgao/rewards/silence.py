"""Telling a reward that never gives a score from one that only scores a rare kind of prompt or reply."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from datasets import Dataset

from ..checks import InputError
from ..data.rows import Row

# A reward that scores one reply in fifty is this silent in one run of 180.
_MOST_UNSCORED_REPLIES = 256
_MOST_UNSCORED_PART_OF_A_RUN = 0.25
_MOST_ROWS_TRIED, _ROWS_AT_ONCE = 1024, 32


class SilentRewards:
    """Follows the stakeholders that are trained for and whose reward has scored nothing yet."""

    def __init__(self, names: Iterable[str]) -> None:
        self._silent, self._replies = set(names), 0

    def observe(self, names: list[str], rewards: np.ndarray) -> None:
        """Take in `rewards` (replies, names), with NaN for no opinion."""
        self.excuse(name for name, scores in zip(names, rewards.T, strict=True) if not np.isnan(scores).all())
        self._replies += len(rewards)

    def excuse(self, names: Iterable[str]) -> None:
        """For those that are known to have given a score."""
        self._silent.difference_update(names)

    def check(self, dataset: Iterable[Row], progress: float, scores_any: Callable[[str, list[Row]], bool]) -> None:
        """Refuse a reward that has been silent for long, and stays so on rows from all over the `dataset`.

        Args:
            progress: The part of the run's steps that has been taken.
            scores_any: Whether a stakeholder's reward scores any of some rows, beside replies that are at hand.
        """
        if self._replies < _MOST_UNSCORED_REPLIES and progress < _MOST_UNSCORED_PART_OF_A_RUN:
            return
        for name in sorted(self._silent):
            if not any(scores_any(name, rows) for rows in _rows_to_try(dataset)):
                raise InputError(
                    f"The reward of {name!r} never gives a score: it returned None or NaN for all {self._replies} "
                    "replies so far, and for the other prompts too. To only watch it, give it an entitlement of 0."
                )
        self._silent.clear()


def _rows_to_try(dataset: Iterable[Row]) -> Iterator[list[Row]]:
    if isinstance(dataset, Dataset):
        # A mixture of tasks is often sorted by task.
        dataset = dataset.select(np.random.default_rng(0).permutation(len(dataset))[:_MOST_ROWS_TRIED])
    rows = islice(dataset, _MOST_ROWS_TRIED)
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        yield batch
