"""`trl-cgao report` writes the HTML page for earlier runs, evaluations or a sweep."""

import argparse
from pathlib import Path

from ..records import REPORT_FILE
from . import Job
from .help import option_help, refuse_option
from .terminal import print_lines


def prepare(argv: list[str]) -> Job:
    # These options belong to no dataclass and no recipe, so the command does not need TRL.
    parser = argparse.ArgumentParser("trl-cgao report")
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="The folder of a run, an evaluation or a sweep.")
    explanations = option_help("report")
    parser.add_argument("--output", type=Path, help=explanations["output"])
    parser.add_argument("--tolerance", type=float, default=0.5, help=explanations["tolerance"])
    parser.add_argument("--confidence", type=float, default=0.95, help=explanations["confidence"])
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        refuse_option(unknown[0], vars(options))
    # Imported only after the flags are checked, since matplotlib takes most of a second to load.
    from ..report import batches_needed, summary, write_report

    precision = {"tolerance": options.tolerance, "confidence": options.confidence}
    # This call checks both options, even if no run on the page will use them.
    batches_needed(0, **precision)
    only = Path(options.folders[0]) if len(options.folders) == 1 else Path()
    file = options.output or (only if only.is_dir() else only.parent) / REPORT_FILE
    if file.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"`--output` must name an .html file, got {file}.")
    lines = summary(write_report(options.folders, file, **precision), **precision)
    return lambda: print_lines(*lines, f"The report is {file}.")
