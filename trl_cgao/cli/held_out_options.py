"""The part of a recipe that says what to evaluate on."""

import logging
from dataclasses import dataclass
from functools import partial

from datasets import Dataset

from ..checks import check_range, option
from ..data.load import as_table, read_preferences
from ..data.prompts import holds_pairs, read_prompts
from ..data.splits import prompt_hashes, prompt_lot
from .reward_options import RewardOptions
from .seen_prompts import seen_by

logger = logging.getLogger(__name__)


@dataclass
class HeldOutOptions(RewardOptions):
    test_fraction: float = option(1.0, "The part of the prompts to use: with a training run's, its test split.")
    group_column: str | None = option(None, "A column of groups, between which the parity gap is measured.")

    def load_held_out(self, models: list[str]) -> Dataset:
        """Pairs if every source has them, and else prompts. Without those that `models` are known to have seen."""
        check_range("test_fraction", self.test_fraction, highest=1, above=True)
        pairs = all(holds_pairs(**options) for options, _ in self._sources(read_preferences))
        rows, _ = self._read(partial(read_preferences if pairs else read_prompts, group_column=self.group_column))
        rows = [row for row in rows if prompt_lot(row, self.split_seed) < self.test_fraction]
        dataset, seen = self._as_dataset(rows) if pairs else as_table(rows), seen_by(models)
        if not (unseen := [row for row, key in enumerate(prompt_hashes(dataset)) if key not in seen]):
            raise ValueError("The data has no held-out prompt: each is outside the test split, or was trained on.")
        if len(unseen) < len(rows):
            logger.warning("Using %d of %d rows. The others have prompts that were trained on.", len(unseen), len(rows))
        return dataset.select(unseen)
