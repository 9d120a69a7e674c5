"""Reading a recipe and the flags that override it."""

import difflib
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from transformers.trainer_utils import get_last_checkpoint
from trl import TrlParser

from . import COMMANDS


def parse_options(command: str, argv: list[str], *kinds: type) -> tuple[Any, ...]:
    """One instance of each dataclass in `kinds`, from `--config FILE.yaml` and the other flags."""
    parser = TrlParser(
        kinds,
        prog=f"trl-cgao {command}",
        usage="%(prog)s [--config FILE.yaml] [--option value ...]",
        description=COMMANDS[command],
    )
    argv = [part for flag in argv for part in (flag.split("=", 1) if flag.startswith("--config=") else [flag])]
    if argv[-1:] == ["--config"]:
        raise ValueError("`--config` must be followed by a YAML file.")
    try:
        *options, unknown = parser.parse_args_and_config(argv, return_remaining_strings=True)
    except yaml.YAMLError as error:
        raise ValueError(f"The recipe is not valid YAML: {error}") from error
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0]
        close = difflib.get_close_matches(name, [option.name for kind in kinds for option in fields(kind)], n=1)
        raise ValueError(f"There is no option `{name}`." + "".join(f" Did you mean `{match}`?" for match in close))
    return tuple(options)


def protect_earlier_run(output_dir: str, resume_from_checkpoint: str | None = None) -> None:
    """Refuse to train into a folder that holds a model or a checkpoint, unless the run is being resumed."""
    if resume_from_checkpoint is not None or not Path(output_dir).is_dir():
        return
    if any(Path(output_dir).glob("*model*.safetensors")):
        raise ValueError(f"{output_dir} already holds a trained model. Delete it, or choose another `--output_dir`.")
    if last := get_last_checkpoint(output_dir):
        raise ValueError(f"{output_dir} holds an unfinished run. Continue it with `--resume_from_checkpoint {last}`.")
