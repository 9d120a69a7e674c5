"""`trl-cgao evaluate` measures trained models on held-out data."""

from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path

from ..data.row_format import RowFormat
from ..evaluation.evaluate import Evaluation
from ..evaluation.options import EvaluationOptions
from ..records import EVALUATION_FILE, REPORT_FILE, RUN_FILE, run_of, write_record
from ..report import summary, write_report
from ..trainers.dpo.config import CGAODPOConfig
from ..trainers.ppo.config import CGAOPPOConfig
from . import Job
from .data_options import DataOptions
from .display import print_evaluation
from .held_out_options import HeldOutOptions
from .model_options import ModelOptions, default_style
from .options import Recipe, parse_options
from .process import set_up_process
from .recipe import RecipeEntry
from .terminal import print_lines

# These options of a training recipe also apply to evaluation, under another name or under their own.
_RENAMED = {"response_length": "max_new_tokens", "max_completion_length": "max_new_tokens"}
_KEPT = ("max_length", "max_prompt_length", "temperature", "trust_remote_code")


@dataclass
class ModelsToEvaluate:
    """The models, and the folder for their results. `help.toml` explains each option."""

    models: list[str] = field(default_factory=list, metadata={"aliases": ["--model_name_or_path"]})
    output_dir: str = "runs/evaluation"


def prepare(argv: list[str]) -> Job:
    argv = ["--models", *argv] if argv and not argv[0].startswith("-") else argv
    chosen, data, options = parse_options(
        "evaluate", argv, ModelsToEvaluate, HeldOutOptions, EvaluationOptions, rewrite=_from_training_recipe
    )
    models, folder = [chosen.models] if isinstance(chosen.models, str) else chosen.models, Path(chosen.output_dir)
    if (folder / RUN_FILE).exists() or (folder / EVALUATION_FILE).exists():
        raise ValueError(f"{folder} already holds a run or an evaluation. Choose another `--output_dir`.")
    set_up_process()
    if data.data_root:
        options.benchmarks = [b if "=" in b else f"{b}={Path(data.data_root, b.lower())}" for b in options.benchmarks]
    dataset = data.load_held_out(options.style) if data.data else None

    def default_format(name: str) -> RowFormat:
        style_is_unset = dataset is not None and not (options.style or data.sets_style())
        return RowFormat(
            default_style(name, trust_remote_code=options.trust_remote_code) if style_is_unset else "plain"
        )

    evaluation = Evaluation(models, dataset, data.listed_stakeholders(), data.reward_model, options, default_format)
    folder.mkdir(parents=True, exist_ok=True)
    return partial(_run, evaluation, folder)


def _from_training_recipe(recipe: Recipe) -> Recipe:
    """Turn a training recipe into one that evaluates its output, on its test split and for its stakeholders.

    A recipe without any training option is returned unchanged.
    """
    training = {entry.name for kind in (CGAODPOConfig, CGAOPPOConfig, ModelOptions) for entry in fields(kind)}
    own = {entry.name for kind in (ModelsToEvaluate, EvaluationOptions) for entry in fields(kind)}
    if not (training - own - {"model_name_or_path"}) & recipe.keys():
        return recipe
    folder = recipe["output_dir"].text if "output_dir" in recipe else None
    models, run = ([folder], run_of(folder) or {}) if folder else ([], {})
    # Evaluation's `beta` is DPO's. In GRPO, `beta` is the weight of the KL penalty and must not carry over.
    kept = (*_KEPT, "beta") if run.get("method") == "DPO" else _KEPT
    usable = {_RENAMED.get(k, k): v for k, v in recipe.items() if k not in training or k in (*kept, *_RENAMED)}
    implied = {"test_fraction": DataOptions.test_fraction, "models": models}
    return {name: RecipeEntry(value, None, "") for name, value in implied.items()} | usable


def _run(evaluation: Evaluation, folder: Path) -> None:
    write_record(evaluation(), folder / EVALUATION_FILE)
    results = write_report([folder], folder / REPORT_FILE)
    for result in results:
        print_evaluation(result)
    print_lines(*summary(results), f"The report is {folder / REPORT_FILE}.")
