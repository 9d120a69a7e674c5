"""What the speed benchmarks share: each side runs in a fresh process, so that its peak memory is its own."""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    options.add_argument("--model", default="EleutherAI/gpt-neo-125m")
    options.add_argument("--data_root", help="a folder with hh-rlhf/ in it, to read instead of the hub")
    options.add_argument("--seed", type=int, default=0, help="picks the rows")
    options.add_argument("--repeats", type=int, default=1, help="the sides take turns, and medians are reported")
    return options


def hh_pairs(options: argparse.Namespace, count: int, min_length: int, max_length: int) -> list[dict[str, str]]:
    """Random HH-RLHF test pairs that need no truncation, so that both sides train on the same tokens."""
    from transformers import AutoTokenizer

    from trl_cgao import load_preferences

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    pairs = []
    for row in load_preferences("hh-rlhf", split="test", data_root=options.data_root).shuffle(seed=options.seed):
        length = 1 + max(len(tokenizer.encode(row["prompt"] + row[side])) for side in ("chosen", "rejected"))
        if min_length <= length <= max_length:
            pairs.append(row)
        if len(pairs) == count:
            return pairs
    raise ValueError(f"Only {len(pairs)} pairs have {min_length} to {max_length} tokens.")


def quiet_settings(output_dir: str) -> dict[str, Any]:
    import torch

    return {
        "output_dir": output_dir,
        "use_cpu": not torch.accelerator.is_available(),
        "activation_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }


def timed_training(build_trainer: Callable[[], Any]) -> tuple[Any, float]:
    """The trained trainer, and the seconds from its construction to the end of training."""
    from transformers import PrinterCallback

    start = time.perf_counter()
    trainer = build_trainer()
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer, time.perf_counter() - start


def compare(sides: dict[str, Callable[[], dict[str, float]]], repeats: int, rate: str) -> None:
    """Run each side, and print its figures and its ratios to the first."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[name].append(process.submit(_with_peak_memory, side).result())
    medians = {name: {key: statistics.median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
    peer = next(iter(medians.values()))
    for name, figures in medians.items():
        ratios = (
            f"{figures[rate] / peer[rate]:.2f}x the speed in {figures['peak GB'] / peer['peak GB']:.0%} of the memory"
        )
        print(f"{name:<12}" + "  ".join(f"{key} {value:.3g}" for key, value in figures.items()) + f"  ({ratios})")


def _with_peak_memory(side: Callable[[], dict[str, float]]) -> dict[str, float]:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    figures = side()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return figures | {"peak GB": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 1e9}
