"""The numbers behind the page's tables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..records import Record
from .result import Interval, Result


class GainTable(NamedTuple):
    """For each stakeholder, each model's gain; and the range of an axis that holds them all and 0."""

    rows: dict[str, dict[str, Interval]]
    lowest: float
    highest: float

    def place(self, value: float) -> float:
        """The position of `value` on the axis, in percent."""
        return round(100 * (value - self.lowest) / (self.highest - self.lowest), 2)


def gain_tables(results: Sequence[Result]) -> dict[str, GainTable]:
    by_title: dict[str, dict[str, dict[str, Interval]]] = defaultdict(lambda: defaultdict(dict))
    for result in results:
        for title, gains in result.gains.items():
            for name, gain in gains.items():
                by_title[title][name][result.name] = gain
    tables = {}
    for title, rows in by_title.items():
        ends = [0.0, *(end for row in rows.values() for gain in row.values() for end in gain[:3] if end is not None)]
        room = 0.03 * (max(ends) - min(ends)) or 1
        tables[title] = GainTable(rows, min(ends) - room, max(ends) + room)
    return tables


def overall_metrics(sections: Sequence[Record]) -> list[Record]:
    """Each section's overall metrics, with all Alignment Scores under the first one's Shapley shares."""
    weights, columns = sections[0]["alignment_weights"], []
    for section in sections:
        overall, own = dict(section["overall"]), section["stakeholders"]
        if own.keys() != weights.keys():
            del overall["alignment_score"]
        elif section["alignment_weights"] != weights:
            overall["alignment_score"] = {"value": sum(w * own[n]["satisfaction"]["value"] for n, w in weights.items())}
        columns.append(overall)
    return columns


def rows_and_columns(sections: Sequence[Record]) -> tuple[list[str], list[str]]:
    """All stakeholders of `sections`, and their metrics other than the gain."""
    entries = [entry for section in sections for entry in section["stakeholders"].items()]
    metrics = dict.fromkeys(metric for _, own in entries for metric in own if metric != "gain")
    return list(dict(entries)), list(metrics)
