"""Putting the tables and the picture into the results page, whose prose stays as it is."""

from pathlib import Path

from parts import Results
from picture import draw
from tables import table_of

from trl_cgao.records import write_whole


def rewrite(page: Path, results: dict[str, Results]) -> None:
    """A part's table stands between `<!-- the part -->` and `<!-- end -->`."""
    text = page.read_text(encoding="utf-8")
    for part, own in results.items():
        header, *rows = table_of(part, own)
        start = text.index(marker := f"<!-- {part} -->") + len(marker)
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        text = f"{text[:start]}\n\n{lines}\n{text[text.index('<!-- end -->', start) :]}"
    write_whole(text, page)
    if "un_votes" in results:
        draw(results["un_votes"], page.with_name("un_votes.svg"))
