"""Describing a reward in a way that is the same in every run of a script, so that resuming can notice a change."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import PurePath
from typing import Any


def describe_reward(reward: Any) -> Any:
    """A function's source and constants, or a model's name. A change in anything else is not seen."""
    if isinstance(reward, list | tuple):
        return list(map(describe_reward, reward))
    if isinstance(reward, partial):
        return describe_reward([reward.func, reward.args, sorted(reward.keywords.items())])
    if is_dataclass(reward):
        return describe_reward([getattr(reward, entry.name, None) for entry in fields(reward)])
    if inspect.isfunction(reward):
        values = [*(reward.__defaults__ or ()), *_enclosed_values(reward)]
        return _source_of(reward), [value for value in values if isinstance(value, str | float | int)]
    if isinstance(reward, str | PurePath):
        # A folder may have moved.
        return PurePath(reward).name
    return reward if isinstance(reward, float | int | None) else type(reward).__name__


def _enclosed_values(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        # A variable that is assigned later, such as the trainer, has no value yet.
        with suppress(ValueError):
            yield cell.cell_contents


def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        return function.__qualname__
