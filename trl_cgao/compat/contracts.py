"""Checks that the installed TRL and transformers still work as `contracts.toml` says, before anything is trained."""

import inspect
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import transformers
import trl
from packaging.version import Version
from transformers.utils import logging

from ..checks import InputError

logger = logging.get_logger(__name__)

CONTRACTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def check_contracts(config: Any) -> None:
    """Refuse a release whose private names have changed, or an option that we do not know.

    Call it before TRL's `__post_init__`, which may fill in options that the user did not set.
    """
    name = next(name for name in CONTRACTS["options"] if isinstance(config, getattr(trl, name)))
    other_trainers = {f"trl.{other.replace('Config', 'Trainer')}" for other in CONTRACTS["options"] if other != name}
    for owner in CONTRACTS["names"].keys() - other_trainers:
        for broken in broken_contracts(owner, thorough=is_untested(owner.partition(".")[0])):
            refuse_release(f"{owner}.{broken} has changed")
    known = {*CONTRACTS["options"][name], *(option.name for option in fields(transformers.TrainingArguments))}
    for option in fields(getattr(trl, name)):
        default = option.default_factory() if callable(option.default_factory) else option.default
        if option.name not in known and getattr(config, option.name, default) != default:
            refuse_release(f"its option `{option.name}` is new, and might have no effect")
    for library in filter(is_untested, ("trl", "transformers")):
        logger.warning_once(f"This {library} is newer than any that trl_cgao was tested with. It passes our checks.")


def check_rollout(entries: Iterable[str]) -> None:
    if unknown := sorted(set(entries) - set(CONTRACTS["rollout"])):
        refuse_release(f"its rollouts have the new entry `{unknown[0]}`")


def is_untested(library: str) -> bool:
    return Version(resolve_name(library).__version__).release[:2] > Version(CONTRACTS["newest_tested"][library]).release


def broken_contracts(owner: str, thorough: bool) -> Iterator[str]:
    """The names of the class `owner` that are gone or have other parameters.

    Args:
        thorough: Whether to also see that its code still uses them. A library that wraps its methods hides that.
    """
    kind = resolve_name(owner)
    members = [member for base in kind.__mro__ for member in vars(base).values()] if thorough else []
    used = set().union(*map(_names_in, members))
    for name, pattern in CONTRACTS["names"][owner].items():
        if inspect.isfunction(member := getattr(kind, name, None)):
            parameters = " ".join(list(inspect.signature(member).parameters)[1:])
            holds = bool(re.fullmatch(f"{pattern}|args kwargs", parameters)) and (name in used or not thorough)
        else:
            holds = not pattern and (name in used or hasattr(kind, name) or not thorough)
        if not holds:
            yield name
    for method, names in CONTRACTS["uses"].get(owner, {}).items() if thorough else ():
        if not _names_in(getattr(kind, method, None)).issuperset(names):
            yield method


def refuse_release(reason: str) -> NoReturn:
    tested = " ".join(f'"{library}=={version}.*"' for library, version in CONTRACTS["newest_tested"].items())
    raise InputError(
        f"This release of trl_cgao does not work with TRL {trl.__version__} and transformers "
        f"{transformers.__version__}: {reason}. Upgrade trl_cgao, or install the newest releases that it was tested "
        f"with: pip install {tested}"
    )


def _names_in(member: Any) -> set:
    """The attributes and constants that a method's code mentions."""
    code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
    return {*code.co_names, *code.co_consts} if code else set()
