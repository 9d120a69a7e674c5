"""A command's options, from a recipe and the flags that override it."""

import argparse
import os
import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from transformers.hf_argparser import string_to_bool
from trl import TrlParser

from ..checks import is_number
from ..data.rows import number
from . import usage_of
from .flags import refuse_option
from .recipe import Entry, read_recipe

Recipe = dict[str, Entry]


def parse_options(
    command: str, argv: list[str], *kinds: type, rewrite: Callable[[Recipe], Recipe] = dict
) -> tuple[Any, ...]:
    """One instance of each dataclass in `kinds`, from `--config FILE.yaml` after `rewrite`, and the other flags."""
    parser = TrlParser(kinds, prog=f"trl-cgao {command}", usage=usage_of(command))
    types = {name: hint for kind in kinds for name, hint in get_type_hints(kind).items()}
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    chosen, argv = finder.parse_known_args(argv)
    if chosen.config is not None:
        parser.set_defaults_with_config(**_defaults(rewrite(read_recipe(chosen.config)), parser, types))
    *options, unknown = parser.parse_args_into_dataclasses(argv, return_remaining_strings=True)
    if unknown:
        refuse_option(unknown[0].lstrip("-").partition("=")[0], types)
    return tuple(options)


def _defaults(recipe: Recipe, parser: TrlParser, types: dict[str, Any]) -> dict[str, Any]:
    # A flag's aliases hold in a recipe too.
    actions = {flag[2:]: action for action in parser._actions if action.nargs != 0 for flag in action.option_strings}
    defaults = {}
    for name, entry in recipe.items():
        try:
            if name == "env":
                _set_environment(entry.value)
            elif (action := actions.get(name)) is None:
                refuse_option(name, types)
            elif action.dest in defaults:
                raise ValueError(f"`{name}` sets `{action.dest}`, which is given twice.")
            else:
                defaults[action.dest] = _converted(name, entry, types[action.dest])
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ValueError(f"{entry.place}: {error}") from error
    return defaults


def _set_environment(variables: Any) -> None:
    if not isinstance(variables, dict):
        raise ValueError(f"`env` must map names to values, got {variables!r}.")
    os.environ.update({name: str(value) for name, value in variables.items()})


def _converted(name: str, entry: Entry, hint: Any) -> Any:
    """YAML's guess at a value's type gives way to the option's own."""
    kinds = set(get_args(hint)) if get_origin(hint) in (Union, UnionType) else {hint}
    if entry.value is None:
        if NoneType not in kinds:
            raise ValueError(f"`{name}` needs a value.")
        return None
    if (kinds := kinds - {NoneType}) <= {int, float}:
        return _number(name, entry, whole=float not in kinds)
    if kinds == {bool}:
        return string_to_bool(str(entry.value).strip())
    if name.endswith("_strategy") and entry.value is False:
        return "no"
    return entry.text if kinds == {str} and is_number(entry.value) else entry.value


def _number(name: str, entry: Entry, whole: bool) -> float:
    # YAML reads 010 as 8.
    value = entry.value if isinstance(entry.value, float) else number(entry.text, f"`{name}`")
    if value is None or isinstance(entry.value, bool):
        raise ValueError(f"`{name}` must be a number, got {entry.text or entry.value}.")
    # The point in 10.000 may mark thousands.
    if whole and (not value.is_integer() or re.fullmatch(r"\d+\.\d{3}", entry.text or "")):
        raise ValueError(f"`{name}` must be a whole number, got {entry.text}.")
    return int(value) if whole else value
