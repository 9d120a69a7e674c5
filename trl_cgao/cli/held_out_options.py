"""The options that say which data to evaluate on."""

from dataclasses import dataclass
from functools import partial

from datasets import Dataset

from ..checks import check_range
from ..data.load import as_table, read_preferences
from ..data.prompts import holds_pairs, read_prompts
from ..data.splits import prompt_lot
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
        rows = [row for row in self._read(reader, style)[0] if prompt_lot(row, self.split_seed) < self.test_fraction]
        if not rows:
            raise ValueError("The data has no held-out prompt: each is outside the test split.")
        return self._as_dataset(rows) if pairs else as_table(rows)
