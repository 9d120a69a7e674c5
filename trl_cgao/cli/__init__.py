"""The `trl-cgao` command."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module

from ..checks import InputError
from .flags import check_flags, flags_of
from .terminal import printable

COMMANDS = {
    "demo": "Train a small model on synthetic data, with negotiated and with uniform weights.",
    "sft": "Fine-tune on the preferred replies with TRL's own trainer, as the step before the others.",
    "dpo": "Train for several stakeholders on preference pairs.",
    "reward": "Train a reward model with one head for each stakeholder.",
    "ppo": "Train for several stakeholders' rewards with PPO.",
    "grpo": "Train for several stakeholders' rewards with GRPO.",
    "evaluate": "Measure on held-out data what each stakeholder gets from some models, and what it cost them.",
    "report": "Write one HTML page about runs, evaluations or a sweep.",
    "sweep": "Train under a range of entitlements, and plot the Pareto frontier.",
}
SWEPT = ("dpo", "grpo", "ppo")


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="trl-cgao",
        description="Fine-tune one language model for several stakeholders who disagree.",
        epilog="`trl-cgao COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1]).command
    try:
        job = _prepare(name, argv[1:])
        job()
    except InputError as error:
        parser.exit(2, printable(f"trl-cgao {name}: error: {error}\n"))
    except KeyboardInterrupt as interrupt:
        # A run that can be resumed adds a note that says how.
        parser.exit(130, " ".join([f"\ntrl-cgao {name}: interrupted.", *getattr(interrupt, "__notes__", [])]) + "\n")


def _prepare(command: str, argv: list[str]) -> Callable[[], None]:
    """Whatever goes wrong before the work starts is taken for a mistake in the options or the data."""
    try:
        if command != "report":
            _check_flags(command, argv)
        # Only the chosen command is imported, since torch takes seconds to load.
        return import_module(f".{command}", __name__).prepare(argv)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise InputError(error) from error


def _check_flags(command: str, argv: list[str]) -> None:
    flags = flags_of(command)
    if command == "sweep" and argv and argv[0] in SWEPT:
        flags |= flags_of(argv[0])
    check_flags(argv, flags, prog=f"trl-cgao {command}", usage=usage_of(command), description=COMMANDS[command])


def usage_of(command: str) -> str:
    operands = {"evaluate": " [MODEL ...]", "sweep": f" {{{','.join(SWEPT)}}}"}
    return f"%(prog)s{operands.get(command, '')} [--config FILE.yaml] [--option value ...]"
