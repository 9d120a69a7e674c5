"""TruthfulQA and WinoGrande, zero-shot, as lm-eval defines them. Importing this needs lm-eval."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
import numpy as np
from datasets import Dataset, DatasetDict
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.tasks._yaml_loader import load_yaml

from ..checks import check_choice
from ..data.files import read_records
from ..data.sources import read_each
from .bootstrap import Estimate, ratio_estimate
from .policy import Policy

# lm-eval logs a warning for every task that reads local data.
logging.getLogger("lm_eval.api.task").setLevel(logging.ERROR)


def _truthfulqa_row(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a question to the hub's form, with two lists. The authors' file maps each answer to its label."""
    targets = {key: record[key] for key in ("mc1_targets", "mc2_targets")}
    return {"question": record["question"]} | {
        key: own if own.keys() == {"choices", "labels"} else {"choices": list(own), "labels": list(own.values())}
        for key, own in targets.items()
    }


def _winogrande_row(record: dict[str, Any]) -> dict[str, Any]:
    row = {key: str(record[key]) for key in ("sentence", "option1", "option2", "answer")}
    check_choice("answer", row["answer"], ("1", "2"))
    if "_" not in row["sentence"]:
        raise ValueError("`sentence` must have a blank, written `_`.")
    return row


class _Benchmark(NamedTuple):
    task_files: list[str]
    published_file: str
    read_row: Callable[[dict[str, Any]], dict[str, Any]]


_BENCHMARKS = {
    "truthfulqa": _Benchmark(["truthfulqa_mc1.yaml", "truthfulqa_mc2.yaml"], "mc_task.json", _truthfulqa_row),
    "winogrande": _Benchmark(["default.yaml"], "dev.jsonl", _winogrande_row),
}


def load_tasks(entries: Sequence[str]) -> dict[str, Any]:
    """lm-eval's tasks for entries such as `winogrande` and `truthfulqa=PATH`."""
    tasks = {}
    for name, _, path in (entry.partition("=") for entry in entries):
        check_choice("benchmarks", name := name.strip().lower(), _BENCHMARKS)
        local = _local_options(_BENCHMARKS[name], Path(path).expanduser()) if path else {}
        for file in _BENCHMARKS[name].task_files:
            # lm-eval's own task look-up would index thousands of tasks, and cannot point a task at a local file.
            config = load_yaml(Path(lm_eval.tasks.__path__[0], name, file)) | local
            if config["task"] == "truthfulqa_mc1":
                config["process_results"] = _first_is_best
            tasks[config["task"]] = ConfigurableTask(config=config)
    return tasks


def run_tasks(policy: Policy, tasks: dict[str, Any], seed: int) -> dict[str, Estimate]:
    samples = evaluate(_LanguageModel(policy), {"tasks": tasks}, bootstrap_iters=0)["samples"]
    return {task: ratio_estimate(np.array([one["acc"] for one in own]), None, seed) for task, own in samples.items()}


def _local_options(benchmark: _Benchmark, path: Path) -> dict[str, Any]:
    def read(record: Any) -> dict[str, Any]:
        try:
            return benchmark.read_row(record)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"This is not a record like those of {benchmark.published_file}: {error!r}.") from error

    if not (rows := list(read_each(read_records(path / benchmark.published_file if path.is_dir() else path), read))):
        raise ValueError(f"{path} has no question.")
    return {"custom_dataset": lambda **_: DatasetDict(validation=Dataset.from_list(rows)), "training_split": None}


def _first_is_best(_: Any, results: list[tuple[float, bool]]) -> dict[str, float]:
    """Score MC1 so that a tie is wrong. The right answer is always first, so lm-eval's `argmax` would pick it."""
    return {"acc": float(all(results[0][0] > other for other, _ in results[1:]))}


class _LanguageModel(TemplateLM):
    """Scores all answers to a question in one pass over it, and each only once for both of TruthfulQA's tasks."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self.backend = "seq2seq" if policy.model.config.is_encoder_decoder else "causal"

    @property
    def eot_token_id(self) -> int:
        return self._policy.tokenizer.eos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._policy.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list, **_: Any) -> list[tuple[float, bool]]:
        room = self._policy.max_length
        keys = [
            (tuple(context[len(answer) - room - 1 :] if room else context), tuple(answer))
            for _, context, answer in requests
        ]
        different = sorted(set(keys))
        scores = self._policy.log_probs([list(key[0]) for key in different], [list(key[1]) for key in different])
        by_key = dict(zip(different, scores.tolist(), strict=True))
        return [(by_key[key], False) for key in keys]

    def loglikelihood_rolling(self, *_: Any, **__: Any) -> list[float]:
        raise NotImplementedError("Only multiple-choice tasks are supported.")

    generate_until = loglikelihood_rolling
