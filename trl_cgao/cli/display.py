"""What the commands print."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import datasets
import transformers
from rich import box
from rich.console import Console
from rich.table import Table
from transformers import ProgressCallback, Trainer


class CompactProgress(ProgressCallback):
    """A progress bar, and one short line for each log instead of every metric."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        prefix = "" if "loss" in logs else "eval_"
        if self.training_bar is None or f"{prefix}loss" not in logs:
            return
        line = f"step {state.global_step}: {'validation ' if prefix else ''}loss {logs[f'{prefix}loss']:.3f}"
        for key, gain in logs.items():
            if (name := key.removeprefix(f"{prefix}cgao/gain/")) != key:
                weight = "" if prefix else f" weight {logs[f'cgao/weight/{name}']:.2f}"
                line += f" | {name}{weight} gain {gain:+.3f}"
        self.training_bar.write(line)
        sys.stdout.flush()


def show_compact_progress(trainer: Trainer) -> None:
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(CompactProgress)


def hide_set_up_bars() -> None:
    """Bars for steps that take a moment only fill a log file."""
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()


def gain_text(metrics: Mapping[str, float], name: str) -> str:
    if (gain := metrics.get(f"test_cgao/gain/{name}")) is None:
        return "no test pairs"
    error = metrics.get(f"test_cgao/gain_error/{name}")
    return f"{gain:+.3f}" + ("" if error is None else f" ± {error:.3f}")


def print_table(header: list[str], rows: Iterable[list[str]], caption: str) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # Names come from users' files, so nothing in them is markup.
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table)
    console.print(caption, soft_wrap=True)
