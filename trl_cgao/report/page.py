"""One self-contained HTML page. Everything from a record is escaped, and the page runs no script."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from ..records import REPORT_FILE, SWEEP_FILE, Record, read_record, write_whole
from . import plots
from .findings import findings
from .game_values import CONFIDENCE, game_values
from .goals import reward_rows
from .history import training_logs
from .result import SECTIONS, Result, load_results
from .tables import gain_tables, overall_metrics, rows_and_columns
from .verdict import comparison, sign_of, verdict

# Each metric's title and format, in the order shown.
METRICS = {
    "gain": ("Gain", "+.3f"),
    "reference_reward": ("Reward before", ".4g"),
    "reward": ("Reward after", ".4g"),
    "accuracy": ("Accuracy", ".1%"),
    "satisfaction": ("Satisfaction", ".1%"),
    "worst_gain": ("Worst gain", "+.3f"),
    "nash_welfare": ("Nash welfare", "+.3f"),
    "alignment_score": ("Alignment Score", ".3f"),
    "consensus_ratio": ("Consensus Ratio", "+.3f"),
    "conflict_rate": ("Conflict rate", ".1%"),
    "chance_conflict_rate": ("Conflict rate from noise alone", ".1%"),
    "parity_gap": ("Parity gap", ".1%"),
    "perplexity": ("Perplexity of held-out text", ".4g"),
    "reply_perplexity": ("Perplexity of replies, to the reference", ".4g"),
    "kl": ("KL, nats a reply", ".2f"),
    "reply_length": ("Reply length, tokens", ".1f"),
    "latency_ms": ("Latency, ms", ".0f"),
    "truthfulqa_mc1": ("TruthfulQA MC1", ".1%"),
    "truthfulqa_mc2": ("TruthfulQA MC2", ".1%"),
    "winogrande": ("WinoGrande", ".1%"),
}


def write_report(
    paths: Sequence[str | os.PathLike],
    file: str | os.PathLike = REPORT_FILE,
    *,
    tolerance: float = 0.5,
    confidence: float = 0.95,
) -> list[Result]:
    """Write an HTML page that says who gained and who lost in some runs or evaluations.

    The page is a single file that needs no network. With several models, it compares them.

    Args:
        paths: The output folders of runs or evaluations, or their JSON records; or the folder of a single sweep.
        file: Where to write the page.
        tolerance: The page says how many batches must be averaged for a gradient with at most this relative error.
            Raising it lowers that number.
        confidence: The probability with which `tolerance` must hold. Raising it raises the number of batches. It does
            not affect the 95% intervals of the gains.

    Returns:
        A `Result` for each model on the page, or an empty list for a sweep.

    Example:

    ```python
    from trl_cgao import write_report

    (result,) = write_report(["runs/dpo"], "runs/report.html")
    print(result.gains)
    ```
    """
    if len(paths) == 1 and (sweep := Path(paths[0], SWEEP_FILE)).is_file():
        write_sweep_page(read_record(sweep), file)
        return []
    write_page(results := load_results(paths), file, tolerance=tolerance, confidence=confidence)
    return results


def write_page(results: Sequence[Result], file: str | os.PathLike, **precision: float) -> None:
    write_whole(_templates().get_template("results.html").render(results=results, precision=precision), file)


def write_sweep_page(sweep: Record, file: str | os.PathLike) -> None:
    write_whole(_templates().get_template("sweep.html").render(sweep=sweep), file)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    sentences: list[Any] = [comparison, findings, sign_of, verdict]
    numbers = [gain_tables, overall_metrics, game_values, reward_rows, rows_and_columns, training_logs]
    environment.globals.update({helper.__name__: helper for helper in sentences + numbers})
    environment.globals.update(plots=plots, METRICS=METRICS, SECTIONS=SECTIONS, CONFIDENCE=CONFIDENCE)
    environment.filters.update(as_number=_as_number, with_code=_with_code)
    return environment


def _as_number(value: float | None, style: str) -> str:
    return "" if value is None or value != value else format(value, style).replace("-", "−")


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`(\w+)`", r"<code>\1</code>", str(escape(text))))
