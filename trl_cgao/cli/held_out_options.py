"""The part of a recipe that says what to evaluate on."""

import logging
from dataclasses import dataclass
from functools import partial

from datasets import Dataset

from ..checks import check_range, option
from ..data.load import as_dataset, as_table, read_preferences
from ..data.prompts import holds_pairs, read_prompts
from ..data.splits import prompt_lot
from ..records import Record
from .reward_options import RewardOptions

logger = logging.getLogger(__name__)


@dataclass
class HeldOutOptions(RewardOptions):
    test_fraction: float = option(
        1.0,
        "The part of the prompts to use. By default all, or a run's test split if the data holds its training rows.",
    )
    group_column: str | None = option(None, "A column of groups, between which the parity gap is measured.")

    def load_held_out(self, runs: list[Record]) -> Dataset:
        """Pairs if every source has them, and else prompts. Never one that any of `runs` is seen to have trained on."""
        check_range("test_fraction", self.test_fraction, highest=1, above=True)
        pairs = all(holds_pairs(**options) for options, _ in self._sources(read_preferences))
        rows, _ = self._read(partial(read_preferences if pairs else read_prompts, group_column=self.group_column))
        splits = {(self.split_seed, self.test_fraction)}
        for split in (run["split"] for run in runs if "split" in run):
            if not set(split["training_lots"]).isdisjoint(prompt_lot(row, split["seed"]) for row in rows):
                logger.info("The data holds prompts that a model was trained on, so only its test split is used.")
                splits.add((split["seed"], split["test_fraction"]))
        if not (rows := [row for row in rows if all(prompt_lot(row, seed) < part for seed, part in splits)]):
            raise ValueError("No prompt of the data is in the test split of every model. Give other, held-out data.")
        return as_dataset(rows) if pairs else as_table(rows)
