"""A command's options, from a recipe and the flags that override it."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers.hf_argparser import string_to_bool
from trl import TrlParser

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
    types = {option.name: option.type for kind in kinds for option in fields(kind)}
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
            elif name in actions:
                action = actions[name]
                defaults[action.dest] = _converted(name, entry, action, str(types[action.dest]))
            else:
                refuse_option(name, types)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ValueError(f"{entry.place}: {error}") from error
    return defaults


def _set_environment(variables: Any) -> None:
    if not isinstance(variables, dict):
        raise ValueError(f"`env` must map names to values, got {variables!r}.")
    os.environ.update({name: str(value) for name, value in variables.items()})


def _converted(name: str, entry: Entry, action: argparse.Action, declared: str) -> Any:
    """YAML's guess at a value's type gives way to the option's own."""
    value, kind = entry.value, declared.removeprefix("<class '").removesuffix("'>").removesuffix(" | None")
    if kind in ("int", "float"):
        value = number(value if entry.text is None or value is None else entry.text, f"`{name}`")
        if value is not None and kind == "int":
            if not value.is_integer():
                raise ValueError(f"`{name}` must be a whole number, got {entry.text}.")
            value = int(value)
    elif kind == "bool" and value is not None:
        value = string_to_bool(str(value).strip())
    elif name.endswith("_strategy") and value is False:
        value = "no"
    elif action.type is str and entry.text is not None and not isinstance(value, bool | None):
        value = entry.text
    if value is None and "None" not in declared:
        raise ValueError(f"`{name}` needs a value.")
    return value
