"""The options that say which data to train on, and for which stakeholders."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any

from datasets import Dataset, concatenate_datasets

from ..checks import check_keys
from ..data.load import as_dataset, as_table, read_preferences
from ..data.names import spell_alike
from ..data.prompts import read_prompts
from ..data.rows import DEFAULT_STAKEHOLDER, Row, number
from ..data.sources import has_own_splits
from ..data.splits import prompt_lot, split_by_prompt, split_pairs
from ..data.styles import restyle
from ..stakeholder import Stakeholder, as_stakeholders
from .recipe import parse_inline_yaml

# The keys are `train`, `validation` and `test`. A split without rows is left out.
Splits = dict[str, Dataset]
# For each source, the number of rows that were dropped for each reason.
Dropped = dict[str, dict[str, int]]
# The rows of sources that come without splits, under `UNSPLIT`, and those of the others under their splits' names.
Parts = dict[str, list[Row]]

UNSPLIT, _SPLITS = "unsplit", ("train", "validation", "test")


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
        """Return the stakeholders that the option `stakeholders` names, or None if it is not set."""
        given = parse_inline_yaml("stakeholders", self.stakeholders)
        if isinstance(given, dict):
            return as_stakeholders([self.stakeholder(str(name), settings) for name, settings in given.items()])
        if given is not None and not isinstance(given, list):
            raise ValueError(f"`stakeholders` must map names to entitlements, as in '{{a: 2, b: 1}}', got {given!r}.")
        return None if given is None else as_stakeholders(given)

    def stakeholder(self, name: str, settings: Any) -> Stakeholder:
        """Build one stakeholder from an entitlement, or from a mapping with `entitlement` and `min_gain`."""
        settings = settings if isinstance(settings, dict) else {"entitlement": settings}
        check_keys(f"stakeholders.{name}", settings, ["entitlement", "min_gain"])
        return Stakeholder(name, **with_numbers(name, settings))

    def load_pairs(self, style: str | None = None) -> tuple[Splits, Dropped]:
        """Read all sources as preference pairs, and split those that come without splits."""
        parts, dropped = self._read(read_preferences, style)
        rows = list(chain(*parts.values()))
        if 0 < sum(DEFAULT_STAKEHOLDER in row["preferences"] for row in rows) < len(rows):
            raise ValueError("One source in `data` names no stakeholder. Give it `stakeholder: NAME`.")
        return self._for_training(self._split(self._as_dataset(rows), parts, split_pairs)), dropped

    def load_prompts(self, style: str | None = None) -> tuple[Splits, Dropped]:
        """Read the prompts of all sources, and split those that come without splits."""
        parts, dropped = self._read(read_prompts, style)
        return self._for_training(self._split(as_table(list(chain(*parts.values()))), parts, split_by_prompt)), dropped

    def _as_dataset(self, rows: list[Row]) -> Dataset:
        """Build a dataset of pairs, in which stakeholders' names are spelled as in the option `stakeholders`."""
        spell_alike(rows, [stakeholder.name for stakeholder in self.listed_stakeholders() or ()])
        return as_dataset(rows)

    def sets_style(self) -> bool:
        """Return whether some entry of `data` has a `style` of its own."""
        return any(options.get("style") for options, _ in self._sources(read_preferences))

    def _read(self, reader: Callable, style: str | None) -> tuple[Parts, Dropped]:
        """Read every source with `reader`.

        Rows keep the form that they have in their files, because reward functions receive them in that form. The
        trainer applies the command's `style` when it tokenises. It is applied here only if text and messages are mixed.
        """
        parts: Parts = {name: [] for name in (UNSPLIT, *_SPLITS)}
        dropped: Dropped = {}
        for options, max_rows in list(self._sources(reader)):
            is_split = "split" not in options and has_own_splits(options["source"], options["data_root"])
            for part in _SPLITS if is_split else [UNSPLIT]:
                kept, reasons = reader(**options | ({"split": part} if is_split else {}))
                parts[part] += sorted(kept, key=lambda row: prompt_lot(row, "sample"))[:max_rows] if max_rows else kept
                dropped[options["source"]] = dict(reasons + Counter(dropped.get(options["source"], {})))
        # One table cannot hold both text and messages.
        if style is not None and len({type(row["prompt"]) for row in chain(*parts.values())}) > 1:
            parts = {name: [restyle(row, style) for row in rows] for name, rows in parts.items()}
        return parts, dropped

    def _sources(self, reader: Callable) -> Iterator[tuple[dict[str, Any], int | None]]:
        """Check each entry of `data`, and yield its keyword arguments for `reader` and its `max_rows`."""
        if not (sources := parse_inline_yaml("data", self.data)):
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

    def _split(self, dataset: Dataset, parts: Parts, split: Callable[..., Splits]) -> Splits:
        """`dataset` holds the rows of all `parts` in turn, so that all splits have the same columns."""
        ends = accumulate(map(len, parts.values()), initial=0)
        own = {name: dataset.select(list(range(*span))) for name, span in zip(parts, pairwise(ends), strict=True)}
        cut = split(own[UNSPLIT], self.validation_fraction, self.test_fraction, self.split_seed)
        joined = {name: [part for part in (cut[name], own.get(name, [])) if len(part)] for name in _SPLITS}
        return {name: concatenate_datasets(filled) for name, filled in joined.items() if filled}

    def _for_training(self, splits: Splits) -> Splits:
        if "train" not in splits:
            raise ValueError("Every prompt was held out. Lower `validation_fraction` and `test_fraction`.")
        return splits


def with_numbers(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A stakeholder's numeric `settings`, with those that a recipe gave as text read as numbers."""
    return settings | {k: number(v, f"The `{k}` of {name!r}") for k, v in settings.items() if isinstance(v, str)}
