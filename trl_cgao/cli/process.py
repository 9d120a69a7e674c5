"""Settings for the whole process."""

import sys

import datasets
import transformers

from ..hardware import has_accelerator, tune_cpu


def set_up_process(use_cpu: bool = False) -> None:
    """Change the settings that affect the whole process. Only a command may, since it owns its process."""
    if use_cpu or not has_accelerator():
        tune_cpu()
    # In a log file, progress bars for steps that take only a moment are noise.
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
