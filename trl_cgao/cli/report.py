"""`trl-cgao report`"""

import argparse
from collections.abc import Callable
from pathlib import Path

from ..records import REPORT_FILE
from . import COMMANDS
from .terminal import print_lines


def prepare(argv: list[str]) -> Callable[[], None]:
    parser = argparse.ArgumentParser("trl-cgao report", description=COMMANDS["report"])
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="A run, an evaluation or a sweep.")
    parser.add_argument(
        "--output", type=Path, help=f"The page. By default {REPORT_FILE}, in the folder if there is one, and else here."
    )
    parser.add_argument("--tolerance", type=float, default=0.5, help="For the batches to average: the relative error.")
    parser.add_argument("--confidence", type=float, default=0.95, help="The probability that it holds.")
    options = parser.parse_args(argv)
    # After the flags are checked, since matplotlib takes most of a second to load.
    from ..report import batches_needed, summary, write_report

    precision = {"tolerance": options.tolerance, "confidence": options.confidence}
    batches_needed(0, **precision)
    only = Path(options.folders[0]) if len(options.folders) == 1 else Path()
    file = options.output or (only if only.is_dir() else only.parent) / REPORT_FILE
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"`--output` must name an .html file, got {file}.")
    lines = summary(write_report(options.folders, file, **precision), **precision)
    return lambda: print_lines(*lines, f"The report is {file}.")
