"""The part of a recipe that says what to train on, and for whom."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from ..checks import check_keys
from ..data.load import as_dataset, as_table, read_preferences
from ..data.names import spell_alike
from ..data.prompts import read_prompts
from ..data.rows import DEFAULT_STAKEHOLDER, Row, number
from ..data.splits import prompt_lot, split_by_prompt
from ..data.styles import restyle
from ..stakeholder import Stakeholder, as_stakeholders
from .recipe import structured

# `train`, and those of `validation` and `test` that have rows.
Splits = dict[str, Dataset]
# For each source, its dropped rows by reason.
Dropped = dict[str, dict[str, int]]


@dataclass
class DataOptions:
    """The data and the stakeholders. `help.toml` explains each option.

    `data` and `stakeholders` may be lists or mappings, which are written as YAML on the command line too.
    """

    data: str | None = field(default=None, metadata={"aliases": ["--dataset_name"]})
    data_root: str | None = None
    stakeholders: str | None = None
    validation_fraction: float = 0.05
    test_fraction: float = 0.05
    split_seed: int = 0

    def listed_stakeholders(self) -> list[Stakeholder] | None:
        given = structured("stakeholders", self.stakeholders)
        if isinstance(given, dict):
            return as_stakeholders([self.stakeholder(str(name), settings) for name, settings in given.items()])
        if given is not None and not isinstance(given, list):
            raise ValueError(f"`stakeholders` must map names to entitlements, as in '{{a: 2, b: 1}}', got {given!r}.")
        return None if given is None else as_stakeholders(given)

    def stakeholder(self, name: str, settings: Any) -> Stakeholder:
        settings = settings if isinstance(settings, dict) else {"entitlement": settings}
        check_keys(f"stakeholders.{name}", settings, ["entitlement", "min_gain"])
        numbers = {k: number(v, f"The `{k}` of {name!r}") for k, v in settings.items() if isinstance(v, str)}
        return Stakeholder(name, **settings | numbers)

    def load_pairs(self, style: str | None = None) -> tuple[Splits, Dropped]:
        rows, dropped = self._read(read_preferences, style)
        if 0 < sum(DEFAULT_STAKEHOLDER in row["preferences"] for row in rows) < len(rows):
            raise ValueError("One source in `data` names no stakeholder. Give it `stakeholder: NAME`.")
        return self._split(self._as_dataset(rows)), dropped

    def load_prompts(self, style: str | None = None) -> tuple[Splits, Dropped]:
        rows, dropped = self._read(read_prompts, style)
        return self._split(as_table(rows)), dropped

    def _as_dataset(self, rows: list[Row]) -> Dataset:
        """Names in the data are spelled as in `stakeholders`."""
        spell_alike(rows, [stakeholder.name for stakeholder in self.listed_stakeholders() or ()])
        return as_dataset(rows)

    def names_a_style(self) -> bool:
        """Whether some entry of `data` says how its rows are to be written."""
        return any(options.get("style") for options, _ in self._sources(read_preferences))

    def _read(self, reader: Callable, style: str | None) -> tuple[list[Row], Dropped]:
        """Rows stay as they are in their files where they can, since reward functions get them so.

        Args:
            style: The command's. The trainer applies it when it tokenises.
        """
        rows: list[Row] = []
        dropped: Dropped = {}
        for options, max_rows in list(self._sources(reader)):
            kept, reasons = reader(**options)
            rows += kept if max_rows is None else sorted(kept, key=lambda row: prompt_lot(row, "sample"))[:max_rows]
            dropped[options["source"]] = dict(reasons + Counter(dropped.get(options["source"], {})))
        # One table cannot hold both text and messages.
        if style is not None and len({type(row["prompt"]) for row in rows}) > 1:
            rows = [restyle(row, style) for row in rows]
        return rows, dropped

    def _sources(self, reader: Callable) -> Iterator[tuple[dict[str, Any], int | None]]:
        """For each entry of `data`: the arguments of `reader`, and `max_rows`."""
        if not (sources := structured("data", self.data)):
            raise ValueError("`data` is required: a file, a folder, a data set's name, or a list of those.")
        for source in sources if isinstance(sources, list) else [sources]:
            options = dict(source) if isinstance(source, dict) else {"source": str(source)}
            check_keys("data", options, [*inspect.signature(reader).parameters, "max_rows"])
            if "source" not in options:
                raise ValueError(f"Each entry of `data` needs a `source`, got {source}.")
            for key in options.keys() & {"source", "stakeholder", "split"}:
                if not isinstance(options[key], str | None):
                    raise ValueError(f"`{key}` in `data` must be text, got {options[key]!r}. Put it in quotes.")
            max_rows = options.pop("max_rows", None)
            if max_rows is not None and not (isinstance(max_rows, int) and max_rows > 0):
                raise ValueError(f"`max_rows` must be a whole number above 0, got {max_rows!r}.")
            yield {"data_root": self.data_root} | options, max_rows

    def _split(self, dataset: Dataset) -> Splits:
        splits = split_by_prompt(dataset, self.validation_fraction, self.test_fraction, self.split_seed)
        if not len(splits["train"]):
            raise ValueError("Every prompt was held out. Lower `validation_fraction` and `test_fraction`.")
        return {name: split for name, split in splits.items() if len(split)}
