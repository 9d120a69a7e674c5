"""The short help pages. Their text is in `help.toml`, so that they print without importing torch or TRL."""

import difflib
import textwrap
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

_TEXT = tomllib.loads(Path(__file__).with_name("help.toml").read_text(encoding="utf-8"))
COMMANDS: dict[str, dict[str, Any]] = _TEXT["commands"]


def page_options(command: str) -> dict[str, dict[str, Any]]:
    """Return the options on a command's page. For `sweep dpo`, those are the sweep's and then DPO's."""
    options: dict[str, dict[str, Any]] = {}
    for word in command.split():
        for name, overrides in COMMANDS[word]["options"].items():
            options.setdefault(name, _TEXT["options"].get(name, {}) | overrides)
    return options


def option_help(command: str) -> dict[str, str]:
    """Return the explanation of each option that `help.toml` describes, whether or not it is on the page."""
    return {name: option["help"] for name, option in (_TEXT["options"] | page_options(command)).items()}


def usage(command: str) -> str:
    name = command.split()[0]
    return f"trl-cgao {name} {COMMANDS[name].get('usage', '[--config FILE.yaml] [--option value ...]')}"


def help_page(command: str) -> str:
    """Return the text of `trl-cgao COMMAND --help`."""
    page = COMMANDS[command.split()[0]]
    lines = [f"usage: {usage(command)}", "", page["summary"], "", "example:", f"  {page['example']}", "", "options:"]
    for name, option in page_options(command).items():
        value = "|".join(option.get("choices", [])) or option.get("value", "")
        default = f"  (default: {option['default']})" if "default" in option else ""
        lines.append(f"  --{name} {value}".rstrip() + default)
        lines.append(textwrap.indent(textwrap.fill(option["help"], 94, break_on_hyphens=False), " " * 6))
    complete = "sweep dpo" if command == "sweep" else command
    return "\n".join([*lines, "", f"`trl-cgao {complete} --help-all` lists every option."])


def refuse_option(flag: str, known: Iterable[str]) -> NoReturn:
    """Raise an error that names an unknown flag or recipe key, and suggests the closest known option."""
    name = flag.lstrip("-").partition("=")[0]
    close = difflib.get_close_matches(name, known, n=1)
    raise ValueError(f"There is no option `{name}`." + "".join(f" Did you mean `{match}`?" for match in close))
