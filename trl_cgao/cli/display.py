"""What the commands print."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from transformers import ProgressCallback, Trainer, TrainerControl, TrainerState, TrainingArguments

from ..records import REPORT_FILE
from ..report import Result
from ..report.page import METRICS
from .terminal import printable

_WIDTH_IN_A_FILE = 200


class CompactProgress(ProgressCallback):
    """Shows the progress bar, and one short line at each logging step instead of every metric."""

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **kwargs: Any,
    ) -> None:
        prefix = "" if "loss" in logs else "eval_"
        if self.training_bar is None or f"{prefix}loss" not in logs:
            return
        line = f"step {state.global_step}: {'validation ' if prefix else ''}loss {logs[f'{prefix}loss']:.3f}"
        for key, gain in logs.items():
            if (name := key.removeprefix(f"{prefix}cgao/gain/")) != key:
                weight = "" if prefix else f" weight {logs[f'cgao/weight/{name}']:.2f}"
                line += f" | {name}{weight} gain {gain:+.3f}"
                if (reward := logs.get(f"{prefix}rewards/{name}/mean")) is not None:
                    line += f" reward {reward:.3g}"
        self.training_bar.write(line)
        sys.stdout.flush()


def show_compact_progress(trainer: Trainer) -> None:
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(CompactProgress)


def gain_text(metrics: Mapping[str, float], name: str) -> str:
    """Format a stakeholder's gain on the test split with its standard error, as in `+0.120 ± 0.010`."""
    if (gain := metrics.get(f"test_cgao/gain/{name}")) is None:
        return ""
    error = metrics.get(f"test_cgao/gain_error/{name}")
    return f"{gain:+.3f}" + ("" if error is None else f" ± {error:.3f}")


def print_results(record: Mapping[str, Any], metrics: Mapping[str, float], output_dir: str) -> None:
    """Print a run's test results, one row for each stakeholder. Columns that the run lacks are left out."""
    names = list(record["entitlements"])

    def column(values: Mapping[str, float], prefix: str, style: str) -> list[str]:
        return [format(values[prefix + name], style) if prefix + name in values else "" for name in names]

    columns = {
        "stakeholder": names,
        "entitlement": column(record["entitlements"], "", "g"),
        "mean weight": column(record.get("mean_weights", {}), "", ".2f"),
        "held-out gain": [gain_text(metrics, name) for name in names],
        "reward before": column(metrics, "test_cgao/reference_reward/", ".4g"),
        "reward after": column(metrics, "test_cgao/reward/", ".4g"),
        "accuracy": column(metrics, "test_cgao/accuracy/", ".1%"),
        "calibration error": column(metrics, "test_cgao/calibration_error/", ".3f"),
        "pairs": column(metrics, "test_cgao/pairs/", "d"),
        "prompts": column(metrics, "test_cgao/prompts/", "d"),
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    note = (
        "Figures are on the test split; ± is one standard error."
        if metrics
        else "The test split has no held-out prompt."
    )
    if "options" in record:
        note += f" The weighting was `{record['options']['weighting']}`."
        note += " It applies no weights, so they show how much each counted." * (
            record["options"]["weighting"] == "pooled"
        )
    caption = f"{note} The model and {REPORT_FILE} are in {output_dir}."
    print_table(list(shown), map(list, zip(*shown.values(), strict=True)), caption)


def print_evaluation(result: Result) -> None:
    """Print one evaluated model's tables: what each stakeholder gets, and then the model's costs."""

    def figure(metrics: Mapping[str, Any], key: str) -> str:
        value, *ends = [format(number, METRICS[key][1]) for number in metrics.get(key, {}).values()] or [""]
        return f"{value} [{', '.join(ends)}]" if ends else value

    for kind, section in result.sections.items():
        own, overall = section["stakeholders"], section["overall"]
        keys = [key for key in METRICS if any(key in metrics for metrics in own.values())]
        rows = [[name, *(figure(metrics, key) for key in keys)] for name, metrics in own.items()]
        caption = "\n".join(f"  {METRICS[key][0]}: {figure(overall, key)}" for key in METRICS if key in overall)
        print_table([f"On {kind}", *(METRICS[key][0] for key in keys)], rows, caption)
    model = result.evaluation or {}
    costs = [model["costs"], model["reference_costs"]]
    rows = [[METRICS[key][0], *(figure(own, key) for own in costs)] for key in METRICS if key in costs[0]]
    caption = f"The figures above are of {result.name} beside {model['reference']}, with 95% intervals."
    print_table(["Cost", "Model", "Reference"], rows, caption)


def print_table(header: list[str], rows: Iterable[list[str]], caption: str) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(
            title,
            justify="right" if index else "left",
            overflow="fold",
            min_width=max(map(len, title.split()), default=0),
        )
    for row in rows:
        table.add_row(*map(printable, row))
    # Names come from users' files, so rich must not interpret brackets or colons in them.
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE
    )
    console.print(table)
    console.print(printable(caption), soft_wrap=True)
