"""Runs what is missing of the study, and rewrites the tables and the picture of docs/results.md.

Started several times at once, the processes share the work. One with a single thread for each core is fastest.
"""

import argparse
from pathlib import Path

import datasets
import transformers
from filelock import FileLock
from page import rewrite
from parts import PARTS
from store import Store

from trl_cgao.hardware import has_accelerator, tune_cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default="runs/study", help="where finished runs are kept")
    parser.add_argument("--data_root", help="a folder with the data sets, instead of the hub")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default all")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[2] / "docs/results.md")
    options = parser.parse_args()
    if not has_accelerator():
        tune_cpu()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    for waits in (False, True):
        store = Store(options.output_dir.resolve(), options.data_root, waits)
        results = {part: PARTS[part](store) for part in options.parts}
    with FileLock(options.output_dir / "page.lock"):
        rewrite(options.page, results)


main()
