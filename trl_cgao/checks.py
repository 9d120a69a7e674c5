"""Declaring options, and refusing bad ones with the name, the rule and the value."""

import math
from collections.abc import Collection, Iterable
from dataclasses import field
from importlib import import_module
from numbers import Real
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """A mistake in what the user gave that can show as late as during a run. The commands print no traceback for it."""


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, got {value!r}.")


def check_keys(what: str, given: Iterable[str], allowed: list[str]) -> None:
    if unknown := [key for key in given if key not in allowed]:
        raise ValueError(f"`{what}` has no option `{unknown[0]}`, only {allowed}.")


def check_range(name: str, value: Any, lowest: float = 0, highest: float = math.inf, *, above: bool = False) -> None:
    """With `above`, `lowest` itself is refused."""
    if not (is_number(value) and lowest <= value <= highest) or (above and value == lowest):
        rule = f"{'above' if above else 'at least'} {lowest}" + (f" and at most {highest}" * (highest < math.inf))
        raise ValueError(f"`{name}` must be a finite number {rule}, got {value!r}.")


def check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"`confidence` must be between 0 and 1, got {confidence}.")


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs {error.name}. Install it with: pip install "trl_cgao[{extra}]"'
        ) from error
