"""The options that say which data to evaluate on."""

from dataclasses import dataclass, replace
from functools import partial

from datasets import Dataset

from ..checks import check_range
from ..data.load import as_table, read_preferences
from ..data.prompts import holds_pairs, read_prompts
from ..data.splits import split_by_prompt, split_pairs
from .data_options import UNSPLIT
from .reward_options import RewardOptions


@dataclass
class HeldOutOptions(RewardOptions):
    """The data and the stakeholders of `trl-cgao evaluate`. `help.toml` explains each option."""

    test_fraction: float = 1.0
    group_column: str | None = None

    def load_held_out(self, style: str | None) -> Dataset:
        """Read the test split, as preference pairs if every source has them, and otherwise as prompts."""
        check_range("test_fraction", self.test_fraction, highest=1, above=True)
        pairs = all(holds_pairs(**options) for options, _ in self._sources(read_preferences))
        reader = partial(read_preferences if pairs else read_prompts, group_column=self.group_column)
        parts = {name: rows for name, rows in self._read(reader, style)[0].items() if name in (UNSPLIT, "test")}
        rows = parts[UNSPLIT] + parts["test"]
        dataset = self._as_dataset(rows) if pairs else as_table(rows)
        if self.test_fraction == 1:
            return dataset
        only_test = replace(self, validation_fraction=0)
        if "test" not in (splits := only_test._split(dataset, parts, split_pairs if pairs else split_by_prompt)):
            raise ValueError("The data has no held-out prompt: each is outside the test split.")
        return splits["test"]
