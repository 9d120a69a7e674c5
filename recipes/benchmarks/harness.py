"""What the speed benchmarks share: each side runs in a fresh process, so that its peak memory is its own."""

import argparse
import contextlib
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice
from operator import itemgetter
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")

HH = ["hh-rlhf/helpful-base", "hh-rlhf/harmless-base"]


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    options.add_argument("--model", default="EleutherAI/gpt-neo-125m", help="a hub name or an absolute path")
    options.add_argument(
        "--data_root", type=os.path.abspath, help="a folder with hh-rlhf/ and webgpt/ in it, to read instead of the hub"
    )
    options.add_argument("--seed", type=int, default=0, help="picks the rows")
    options.add_argument("--repeats", type=int, default=1, help="the sides take turns, and medians are reported")
    return options


def real_rows(
    options: argparse.Namespace, sources: list[str], count: int, fits: Callable[[int, int], bool]
) -> list[dict]:
    """Random pairs from each source in turn, for which `fits(prompt tokens, most tokens with a reply)` holds.

    Rows that would be truncated are left out, so that both sides work on the same tokens.
    """
    from transformers import AutoTokenizer

    from trl_cgao.data import read_preferences

    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def usable(source: str) -> Iterator[dict]:
        rows, _ = read_preferences(source, split="train" if source == "webgpt" else "test", data_root=options.data_root)
        for row in random.Random(options.seed).sample(rows, len(rows)):
            longest = 1 + max(len(tokenizer.encode(row["prompt"] + row[side])) for side in ("chosen", "rejected"))
            if fits(len(tokenizer.encode(row["prompt"])), longest):
                yield row

    rows = list(islice(chain.from_iterable(zip(*map(usable, sources), strict=False)), count))
    if len(rows) < count:
        raise ValueError(f"Only {len(rows)} rows have such lengths.")
    return rows


def load(options: argparse.Namespace, num_labels: int | None = None) -> Any:
    """The model in bfloat16: a language model, or a classifier with an untrained head, which costs the same."""
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    if num_labels is None:
        return AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
    return AutoModelForSequenceClassification.from_pretrained(options.model, dtype="bfloat16", num_labels=num_labels)


def lora(task_type: str = "CAUSAL_LM") -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, lora_alpha=32, task_type=task_type)


def three_headed_stakeholders(options: argparse.Namespace) -> list:
    """Three stakeholders on one backbone with LoRA, as `CGAORewardTrainer` leaves them."""
    from peft import get_peft_model

    from trl_cgao import Classifier, Stakeholder

    model = get_peft_model(load(options, num_labels=3), lora("SEQ_CLS"))
    return [
        Stakeholder(name, reward=Classifier(model, label))
        for label, name in enumerate(["helpful", "harmless", "webgpt"])
    ]


def quiet_settings() -> dict[str, Any]:
    import torch

    return {
        "output_dir": "output",
        "learning_rate": 5e-5,
        "use_cpu": not torch.accelerator.is_available(),
        "activation_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }


def timed_training(build_trainer: Callable[[], Any]) -> tuple[Any, float]:
    """The trained trainer, and the seconds from its construction to the end of training.

    On a GPU, start-up would outweigh so short a run. There the first quarter of the steps is not timed.
    """
    import torch
    from transformers import PrinterCallback, TrainerCallback

    step_ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
                step_ends.append(time.perf_counter())

    start = time.perf_counter()
    trainer = build_trainer()
    trainer.callback_handler.remove_callback(PrinterCallback)
    trainer.callback_handler.add_callback(Clock)
    trainer.train()
    if warm_up := len(step_ends) // 4:
        return trainer, (step_ends[-1] - step_ends[warm_up - 1]) * len(step_ends) / (len(step_ends) - warm_up)
    return trainer, time.perf_counter() - start


def compare(sides: dict[str, Callable[[], dict[str, float]]], repeats: int, rate: str) -> None:
    """Run each side, and print its figures, and our ratios to the fastest of the others."""
    import torch

    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    for name, side in list(sides.items()) * repeats:
        try:
            figures = in_fresh_process(side)
        except torch.OutOfMemoryError:
            print(f"{name:<15}ran out of memory", flush=True)
        else:
            runs[name].append(figures)
    medians = {name: {key: statistics.median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
    peers = [figures for name, figures in medians.items() if name != "trl_cgao"]
    for name, figures in medians.items():
        line = f"{name:<15}{describe(figures)}"
        if name == "trl_cgao" and (peer := max(peers, key=itemgetter(rate), default=None)):
            line += f"  ({figures[rate] / peer[rate]:.2f}x the speed"
            line += f" in {figures['peak GB'] / peer['peak GB']:.0%} of the memory)"
        print(line, flush=True)


def in_fresh_process(side: Callable[[], dict[str, float]]) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_peak_memory, side).result()


def describe(figures: dict[str, float]) -> str:
    return "  ".join(f"{key} {value:.3g}" for key, value in figures.items())


def _with_peak_memory(side: Callable[[], dict[str, float]]) -> dict[str, float]:
    import torch
    import transformers

    from trl_cgao.hardware import has_accelerator, tune_cpu

    # Every side gets the malloc settings of our commands, so that a ratio compares the trainers alone.
    if not has_accelerator():
        tune_cpu()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        figures = side()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return figures | {"peak GB": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 1e9}
