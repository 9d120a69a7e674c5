"""Reading a recipe and the flags that override it."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from trl import TrlParser

from . import usage_of
from .flags import refuse_option


class _RecipeParser(TrlParser):
    rewrite: Callable[[dict[str, Any]], dict[str, Any]]

    def set_defaults_with_config(self, **recipe: Any) -> list[str]:
        # A flag's aliases hold in a recipe too.
        names = {
            flag.lstrip("-"): action.dest
            for action in self._actions
            if action.nargs != 0
            for flag in action.option_strings
        }
        recipe = {names.get(name, name): value for name, value in self.rewrite(recipe).items()}
        # YAML reads a bare `no` as false.
        strategies = {name: "no" for name, value in recipe.items() if name.endswith("_strategy") and value is False}
        return super().set_defaults_with_config(**recipe | strategies)


def parse_options(
    command: str, argv: list[str], *kinds: type, rewrite: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> tuple[Any, ...]:
    """One instance of each dataclass in `kinds`, from `--config FILE.yaml` after `rewrite`, and the other flags."""
    parser = _RecipeParser(kinds, prog=f"trl-cgao {command}", usage=usage_of(command))
    parser.rewrite = rewrite
    argv = [part for flag in argv for part in (flag.split("=", 1) if flag.startswith("--config=") else [flag])]
    if argv[-1:] == ["--config"]:
        raise ValueError("`--config` must be followed by a YAML file.")
    try:
        *options, unknown = parser.parse_args_and_config(argv, return_remaining_strings=True)
    except yaml.YAMLError as error:
        raise ValueError(f"The recipe is not valid YAML: {error}") from error
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        refuse_option(name, [option.name for kind in kinds for option in fields(kind)])
    return tuple(options)


def find_checkpoint(output_dir: str, given: str | bool | None) -> str | None:
    """The checkpoint that `--resume_from_checkpoint` means: a folder, or `true` for the last one."""
    if str(given).lower() in ("none", "false"):
        return None
    if str(given).lower() == "true":
        given = last_whole_checkpoint(output_dir) or f"{output_dir}/checkpoint-*"
    if not Path(str(given), "trainer_state.json").exists():
        raise ValueError(f"There is no whole checkpoint at {given} to resume from.")
    return str(given)


def last_whole_checkpoint(output_dir: str | Path) -> str | None:
    """The trainer's state is written last, so a checkpoint without it was cut short."""
    whole = [state.parent for state in Path(output_dir).glob("checkpoint-*/trainer_state.json")]
    steps = {int(step): folder for folder in whole if (step := folder.name.removeprefix("checkpoint-")).isdigit()}
    return str(steps[max(steps)]) if steps else None


def protect_earlier_run(output_dir: str, resume_from_checkpoint: str | None = None) -> None:
    """Refuse to train into a folder that holds a model or a checkpoint, unless the run is being resumed."""
    if resume_from_checkpoint is not None or not Path(output_dir).is_dir():
        return
    if any(Path(output_dir).glob("*model*.safetensors")):
        raise ValueError(f"{output_dir} already holds a trained model. Delete it, or choose another `--output_dir`.")
    if last := last_whole_checkpoint(output_dir):
        raise ValueError(f"{output_dir} holds an unfinished run. Continue it with `--resume_from_checkpoint {last}`.")
