"""Checks that the installed TRL and transformers still work as `contracts.toml` says, before anything is trained."""

import inspect
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import transformers
import trl

from ..checks import InputError

CONTRACTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def check_contracts(config: Any) -> None:
    """Refuse releases whose private names have changed, and options of theirs that `config` sets and we do not know."""
    if broken := broken_contracts():
        refuse_release(f"{broken[0]} has changed")
    for name, known in CONTRACTS["options"].items():
        if isinstance(config, trl_config := getattr(trl, name)):
            inherited = {option.name for option in fields(transformers.TrainingArguments)}
            for option in fields(trl_config):
                default = option.default_factory() if callable(option.default_factory) else option.default
                if option.name not in {*known, *inherited} and getattr(config, option.name) != default:
                    refuse_release(f"its option `{option.name}` is new, and might have no effect")


def check_rollout(entries: Iterable[str]) -> None:
    if unknown := sorted(set(entries) - set(CONTRACTS["rollout"])):
        refuse_release(f"its rollouts have the new entry `{unknown[0]}`")


@cache
def broken_contracts() -> list[str]:
    return [
        f"{owner}.{name}"
        for owner, names in CONTRACTS["names"].items()
        for name in _broken_names(resolve_name(owner), names)
    ]


def refuse_release(reason: str) -> NoReturn:
    raise InputError(
        f"This release of trl_cgao does not work with TRL {trl.__version__} and transformers "
        f"{transformers.__version__}: {reason}. Upgrade trl_cgao, or go back to the newest releases that it was tested "
        f"with: pip install {CONTRACTS['newest_tested']}"
    )


def _broken_names(owner: type, patterns: dict[str, str]) -> Iterator[str]:
    members = (inspect.unwrap(member) for kind in owner.__mro__ for member in vars(kind).values() if callable(member))
    codes = [member.__code__ for member in members if inspect.isfunction(member)]
    used = {name for code in codes for name in (*code.co_names, *code.co_consts)}
    for name, pattern in patterns.items():
        if inspect.isfunction(member := getattr(owner, name, None)):
            parameters = " ".join(list(inspect.signature(member).parameters)[1:])
            holds = name in used and re.fullmatch(pattern, parameters) is not None
        else:
            holds = not pattern and (name in used or hasattr(owner, name))
        if not holds:
            yield name
