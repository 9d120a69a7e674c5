"""Calling reward functions as TRL's `GRPOTrainer` does. The trainers, medians and `evaluate` all do it here."""

import asyncio
import inspect
import math
import os
import threading
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from ..checks import InputError
from ..data.rows import Row, Text

_NOT_PASSED_ON = ("prompt", "completion", "completion_ids")


def _ignore(*_: Any, **__: Any) -> None:
    """Stands in for a trainer's logging."""


def reward_arguments(
    rows: Sequence[Row],
    completions: Sequence[Text],
    completion_ids: Sequence[list[int]],
    trainer_state: Any,
    log_extra: Callable = _ignore,
    log_metric: Callable = _ignore,
) -> dict[str, Any]:
    """What a reward function is given: each reply, and each column of the row that it answers."""
    columns = {key: [row[key] for row in rows] for key in rows[0] if key not in _NOT_PASSED_ON}
    return columns | {
        "prompts": [row["prompt"] for row in rows],
        "completions": completions,
        "completion_ids": completion_ids,
        "trainer_state": trainer_state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def call_rewards(
    names: Sequence[str],
    functions: Sequence[Callable],
    arguments: dict[str, Any],
    timed: Callable[[str], AbstractContextManager] = nullcontext,
    trainer_states: Sequence[Any] | None = None,
) -> np.ndarray:
    """Score the replies with each function. Async functions run concurrently.

    Args:
        names: The stakeholder of each function, for messages.
        functions: The reward functions.
        arguments: What each function is given, from `reward_arguments`.
        timed: Takes a stakeholder's name, and gives a context manager that times the call.
        trainer_states: A `trainer_state` for each function, in place of the one in `arguments`.

    Returns:
        An array in float64 of shape (replies, functions), with NaN for no opinion.
    """
    results = []
    for index, (name, function) in enumerate(zip(names, functions, strict=True)):
        arguments = arguments | ({"trainer_state": trainer_states[index]} if trainer_states else {})
        _check_signature(name, function, arguments)
        with nullcontext() if inspect.iscoroutinefunction(function) else timed(name):
            results.append(function(**arguments))

    async def finish(name: str, pending: Awaitable) -> Any:
        with timed(name):
            return await pending

    futures = {
        index: asyncio.run_coroutine_threadsafe(finish(names[index], result), _event_loop(os.getpid()))
        for index, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    results = [futures[index].result() if index in futures else result for index, result in enumerate(results)]
    replies = len(arguments["completions"])
    return np.column_stack([_as_scores(name, result, replies) for name, result in zip(names, results, strict=True)])


def check_finite(rewards: np.ndarray, names: Sequence[str]) -> None:
    if (infinite := np.isinf(rewards).any(axis=0)).any():
        raise InputError(f"The reward of {names[int(infinite.argmax())]!r} is infinite.")


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """The event loop for async rewards. A process keeps one, since an async client is tied to its first loop.

    The loop has a thread of its own, because in a notebook the calling thread is already running one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="trl_cgao rewards", daemon=True).start()
    return loop


def _check_signature(name: str, function: Callable, arguments: dict[str, Any]) -> None:
    try:
        # Its annotations may name types that are imported only for type checkers.
        inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING).bind(**arguments)
    except TypeError as error:
        advice = f"It is given {sorted(arguments)}, and needs `**kwargs` for those that it does not use."
        raise InputError(f"The reward of {name!r} cannot be called: {error}. {advice}") from None


def _as_scores(name: str, result: Any, replies: int) -> list[float]:
    rule = f"The reward of {name!r} must return a list with a number or None for each reply"
    if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0:
        raise InputError(f"{rule}, got {result!r:.80}.")
    scores = []
    for score in result:
        try:
            # Adding 0 refuses a text such as "1", which `float` would accept.
            scores.append(math.nan if score is None else float((score.item() if hasattr(score, "item") else score) + 0))
        except TypeError, ValueError, RuntimeError:
            raise InputError(f"{rule}, got {score!r:.80} for one.") from None
    if len(scores) != replies:
        raise InputError(f"The reward of {name!r} gave {len(scores)} scores for {replies} replies.")
    return scores
