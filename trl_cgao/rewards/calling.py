"""Calling a reward function where TRL does not."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np


def call_reward(name: str, function: Callable, batch: dict[str, Any]) -> np.ndarray:
    """(replies,) the scores of a function as in TRL's `GRPOTrainer`, with NaN for no opinion."""
    scores = function(**batch)
    if inspect.iscoroutine(scores):
        scores = asyncio.run(scores)
    if len(scores) != len(batch["completions"]):
        raise ValueError(f"The reward of {name!r} gave {len(scores)} scores for {len(batch['completions'])} replies.")
    return np.array([np.nan if score is None else float(score) for score in scores])


def check_finite(rewards: np.ndarray, names: list[str]) -> None:
    if (infinite := np.isinf(rewards).any(axis=0)).any():
        raise ValueError(f"The reward of {names[infinite.argmax()]!r} is infinite.")
