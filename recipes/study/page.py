"""Putting the tables into the results page, whose prose stays as it is."""

from pathlib import Path

from parts import Results
from tables import tables

from trl_cgao.records import write_whole


def rewrite_tables(page: Path, results: dict[str, Results]) -> None:
    """A table stands between `<!-- its name -->` and `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for name, (header, *rows) in tables(results):
        start = text.index(marker := f"<!-- {name} -->") + len(marker)
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        text = f"{text[:start]}\n\n{lines}\n{text[text.index('<!-- end -->', start) :]}"
    write_whole(text, page)
