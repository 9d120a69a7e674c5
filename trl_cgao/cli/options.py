"""Parses a command's options from a recipe and from the flags that override it."""

import argparse
import os
import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from transformers.hf_argparser import string_to_bool
from trl import TrlParser

from ..checks import is_number
from ..compat.trainer import CHECKPOINTING
from ..data.rows import number
from .help import option_help, refuse_option, usage
from .recipe import RecipeEntry, read_recipe

Recipe = dict[str, RecipeEntry]


def parse_options(
    command: str, argv: list[str], *option_classes: type, rewrite: Callable[[Recipe], Recipe] = dict
) -> tuple[Any, ...]:
    """Parse a command line, and return one instance of each dataclass in `option_classes`.

    Args:
        command: The command's name, such as `dpo` or `sweep dpo`.
        argv: The flags. They override the recipe that `--config` names.
        *option_classes: The dataclasses whose fields are the command's options.
        rewrite: Changes the recipe before it is applied.
    """
    parser = TrlParser(option_classes, prog=f"trl-cgao {command}", usage=usage(command))
    parser.add_argument("--config")
    explanations = option_help(command)
    for action in parser._actions:
        action.help = action.help or explanations.get(action.dest)
    types = {name: hint for option_class in option_classes for name, hint in get_type_hints(option_class).items()}
    # This first pass builds no dataclass, so a misspelt flag is reported before any error that it causes in a config.
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        refuse_option(unknown[0], [*types, "config"])
    if flags.config is not None:
        parser.set_defaults_with_config(**_defaults(rewrite(read_recipe(flags.config)), parser, types))
    # The last item is a namespace that holds `--config`.
    return parser.parse_args_into_dataclasses(argv)[:-1]


def _defaults(recipe: Recipe, parser: TrlParser, types: dict[str, Any]) -> dict[str, Any]:
    """Convert a recipe to defaults for the parser. Unlike TRL's own loading, this names the line of a mistake."""
    # A recipe may use a flag's aliases. The `--no_` switches take no value, so they are left out.
    actions: dict[str, Any] = {
        flag[2:]: action for action in parser._actions if action.nargs != 0 for flag in action.option_strings
    }
    # The recipes that come with the package also run on a transformers that has the older name.
    actions["activation_checkpointing"] = actions.get(CHECKPOINTING)
    defaults = {}
    for name, entry in recipe.items():
        try:
            if name == "env":
                _set_environment(entry.value)
            elif (action := actions.get(name)) is None or action.dest not in types:
                refuse_option(name, types)
            elif action.dest in defaults:
                raise ValueError(f"`{name}` sets `{action.dest}`, which is given twice.")
            else:
                defaults[action.dest] = _typed_value(name, entry, types[action.dest])
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise ValueError(f"{entry.location}: {error}") from error
    return defaults


def _set_environment(variables: Any) -> None:
    if not isinstance(variables, dict):
        raise ValueError(f"`env` must map names to values, got {variables!r}.")
    os.environ.update({name: str(value) for name, value in variables.items()})


def _typed_value(name: str, entry: RecipeEntry, hint: Any) -> Any:
    """Convert a recipe's value to the option's type `hint`, since YAML only guesses types from the spelling."""
    allowed = set(get_args(hint)) if get_origin(hint) in (Union, UnionType) else {hint}
    if entry.value is None:
        if NoneType not in allowed:
            raise ValueError(f"`{name}` needs a value.")
        return None
    if (allowed := allowed - {NoneType}) <= {int, float}:
        return _number(name, entry, whole=float not in allowed)
    if allowed == {bool}:
        return string_to_bool(str(entry.value).strip())
    # YAML reads the `no` of `eval_strategy: no` as false.
    if name.endswith("_strategy") and entry.value is False:
        return "no"
    return entry.text if allowed == {str} and is_number(entry.value) else entry.value


def _number(name: str, entry: RecipeEntry, whole: bool) -> float:
    # Integers are read from their text, because YAML reads 010 as the octal number 8.
    value = entry.value if isinstance(entry.value, float) else number(entry.text, f"`{name}`")
    if value is None or isinstance(entry.value, bool):
        raise ValueError(f"`{name}` must be a number, got {entry.text or entry.value}.")
    # 10.000 is refused as ambiguous, because in many countries it means ten thousand.
    if whole and (not value.is_integer() or re.fullmatch(r"\d+\.\d{3}", entry.text or "")):
        raise ValueError(f"`{name}` must be a whole number, got {entry.text}.")
    return int(value) if whole else value
