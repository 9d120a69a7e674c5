"""The `trl-cgao` command.

A command has two phases. Its `prepare` function reads and checks the options and the data, and returns a `Job`, which
does the work. Errors in the first phase are the user's to fix, so they are shown without a traceback.
"""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module

from ..checks import InputError
from .help import COMMANDS, help_page
from .terminal import printable

Job = Callable[[], None]
SWEEP_METHODS = ("dpo", "grpo", "ppo")


def main(argv: list[str] | None = None) -> None:
    """Run a command, as in `main(["dpo", "--config", "recipe.yaml"])`. By default, `argv` is the process's own."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="trl-cgao",
        description="Fine-tune one language model for several stakeholders who disagree.",
        epilog="`trl-cgao COMMAND --help` explains a command's main options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, page in COMMANDS.items():
        commands.add_parser(name, help=page["summary"])
    name, flags = parser.parse_args(argv[:1]).command, argv[1:]
    if "--help" in flags or "-h" in flags:
        print(help_page(f"sweep {flags[0]}" if name == "sweep" and flags[0] in SWEEP_METHODS else name))
        parser.exit()
    try:
        # The command's own parser prints its complete help when it is given `--help`.
        job = prepare(name, ["--help" if flag == "--help-all" else flag for flag in flags])
        job()
    except InputError as error:
        parser.exit(2, printable(f"trl-cgao {name}: error: {error}\n"))
    except KeyboardInterrupt as interrupt:
        # A run that can be resumed adds a note that says how.
        parser.exit(130, " ".join([f"\ntrl-cgao {name}: interrupted.", *getattr(interrupt, "__notes__", [])]) + "\n")


def prepare(command: str, argv: list[str]) -> Job:
    """Import and prepare only the chosen command, because torch takes seconds to load and `report` does without it."""
    try:
        if command in ("dpo", "reward", "grpo", "ppo"):
            return import_module(".training", __name__).prepare_training(command, argv)
        return import_module(f".{command}", __name__).prepare(argv)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise InputError(error) from error
