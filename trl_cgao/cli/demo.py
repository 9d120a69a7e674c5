"""`trl-cgao demo` trains twice on synthetic preferences, with uniform and with negotiated weights."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import datasets
from peft import LoraConfig

from ..compat.trainer import CHECKPOINTING
from ..data.load import as_dataset
from ..data.splits import split_by_prompt
from ..data.synthetic import TASTES, synthetic_preferences
from ..forward import task_of
from ..trainers.dpo.config import CGAODPOConfig
from ..trainers.dpo.trainer import CGAODPOTrainer
from . import Job
from .display import gain_text, print_table
from .options import parse_options
from .output_folder import protect_earlier_run
from .process import set_up_process
from .training import train_and_test

_RESULTS_FILE = "demo.json"
_WEIGHTINGS = {"uniform": "fixed", "CGAO": "cgao"}


@dataclass
class DemoOptions:
    """The demo's options. `help.toml` explains each."""

    output_dir: str = "runs/demo"
    model_name_or_path: str = "EleutherAI/pythia-70m"
    max_steps: int = 60
    seed: int = 0


def prepare(argv: list[str]) -> Job:
    (options,) = parse_options("demo", argv, DemoOptions)
    # The demo may overwrite its own earlier output, but no other run.
    if not Path(options.output_dir, _RESULTS_FILE).exists():
        protect_earlier_run(options.output_dir)
    set_up_process()
    datasets.disable_progress_bars()
    splits = split_by_prompt(as_dataset(synthetic_preferences(seed=options.seed)), validation=0.2, test=0.2)
    trainers = {label: _trainer(options, weighting, splits) for label, weighting in _WEIGHTINGS.items()}
    return partial(_run, trainers, splits["test"], Path(options.output_dir))


def _trainer(options: DemoOptions, weighting: str, splits: dict[str, datasets.Dataset]) -> CGAODPOTrainer:
    no_checkpointing: dict = {CHECKPOINTING: False}
    args = CGAODPOConfig(
        options.output_dir,
        weighting=weighting,
        max_steps=options.max_steps,
        seed=options.seed,
        learning_rate=2e-4,
        save_strategy="no",
        logging_steps=20,
        **no_checkpointing,
    )
    return CGAODPOTrainer(
        options.model_name_or_path,
        args=args,
        train_dataset=splits["train"],
        eval_dataset=splits["validation"],
        stakeholders=list(TASTES),
        peft_config=LoraConfig(r=16, lora_alpha=32, task_type=task_of(options.model_name_or_path)),
    )


def _run(trainers: dict[str, CGAODPOTrainer], test: datasets.Dataset, output_dir: Path) -> None:
    print("Synthetic preferences: students, hobbyists and parents like excited replies. Experts dislike them.")
    results = {}
    for label, trainer in trainers.items():
        print(f"\nTraining with {label} weights", flush=True)
        results[label] = train_and_test(trainer, test, save=label == "CGAO")
    (output_dir / _RESULTS_FILE).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    weights = trainers["CGAO"].negotiator.mean_weights
    print_table(
        ["stakeholder", "gain, uniform", "gain, CGAO", "mean weight, CGAO"],
        [
            [name, *(gain_text(metrics, name) for metrics in results.values()), f"{weight:.2f}"]
            for name, weight in zip(TASTES, weights, strict=True)
        ],
        "Gains are on held-out prompts, ± one standard error. Below 0 is worse than before training.\n"
        f"The CGAO adapter is in {output_dir}.",
    )
