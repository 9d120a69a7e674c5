"""`--help` and the first check of a command's flags, at once: importing the configs would take seconds, for torch.

So the options are read from the source of their dataclasses, which is never run.
"""

import argparse
import ast
import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

_SOURCES = {
    "transformers": ["training_args.py"],
    "trl": [f"trainer/{name}_config.py" for name in ("base", "dpo", "grpo", "model", "reward", "sft")],
    "trl_cgao": ["cli/*.py", "trainers/**/config.py", "*/options.py"],
}
_NUMBERS = {"int": int, "float": float}
_PLACEHOLDERS = {"int": "N", "float": "X", "bool": "true|false"}


class Flag(NamedTuple):
    owner: str
    kind: str
    default: str
    help: str
    choices: Any
    aliases: list[str]


def check_flags(argv: list[str], flags: dict[str, Flag], **about: str) -> None:
    """Print the help if it is asked for, and refuse an unknown flag, a number that is none, or an unknown choice."""
    parser = argparse.ArgumentParser(allow_abbrev=False, **about)  # type: ignore[arg-type]
    parser.add_argument("--config", metavar="FILE.yaml", help="A recipe with any of these options. Flags override it.")
    groups = {owner: parser.add_argument_group(owner) for owner in dict.fromkeys(flag.owner for flag in flags.values())}
    for name, flag in flags.items():
        kind = flag.kind.removesuffix(" | None")
        default = f" (default: {flag.default})" if flag.default not in ("", "None") else ""
        groups[flag.owner].add_argument(
            f"--{name}",
            *flag.aliases,
            nargs="*" if "list" in kind else "?" if "bool" in kind or name == "fsdp" else None,
            type=_type_of(kind, optional=kind != flag.kind),
            choices=flag.choices,
            metavar=None if flag.choices else _PLACEHOLDERS.get(kind, "VALUE"),
            help=flag.help.replace("%%", "%").replace("%", "%%") + default,
        )
    known = [
        *flags,
        *(f"no_{name}" for name in flags),
        *(alias[2:] for flag in flags.values() for alias in flag.aliases),
    ]
    for unknown in parser.parse_known_args(argv)[1]:
        name = unknown.lstrip("-").partition("=")[0].replace("-", "_")
        # The full parser takes dashes for underscores, and any abbreviation that is clear.
        if unknown.startswith("--") and not any(option.startswith(name) for option in [*known, "config"]):
            refuse_option(name, flags)


def _type_of(kind: str, optional: bool) -> Callable[[str], Any]:
    convert = _NUMBERS.get(kind, str)

    def value(text: str) -> Any:
        return None if optional and kind in _NUMBERS and text.lower() in ("none", "null") else convert(text)

    # argparse names it in its error.
    value.__name__ = kind
    return value


def refuse_option(name: str, options: Iterable[str]) -> NoReturn:
    close = difflib.get_close_matches(name, options, n=1)
    raise ValueError(f"There is no option `{name}`." + "".join(f" Did you mean `{match}`?" for match in close))


def flags_of(command: str) -> dict[str, Flag]:
    """The fields of the classes that the command's module lists as `OPTIONS`, with ours before the inherited ones."""
    listed = _constants(_parse(Path(__file__).with_name(f"{command}.py")))["OPTIONS"]
    flags: dict[str, Flag] = {}
    for kind in (node.id for node in ast.walk(listed) if isinstance(node, ast.Name)):
        for name, flag in _fields(kind):
            # A subclass that only changes a default says nothing else.
            flags[name] = flag if name not in flags else flags[name]._replace(help=flags[name].help or flag.help)
    return flags


def _fields(kind: str) -> Iterator[tuple[str, Flag]]:
    definition, constants = _classes()[kind]
    for node in definition.body:
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            default, nodes = _declaration(node.value)
            metadata = {key: _value(constants.get(getattr(value, "id", ""), value)) for key, value in nodes.items()}
            if not node.target.id.startswith("_") and metadata.get("init") is not False:
                aliases = metadata.get("aliases") or []
                details = str(metadata.get("help") or ""), metadata.get("choices"), aliases
                yield node.target.id, Flag(kind, ast.unparse(node.annotation), default, *details)
    for base in definition.bases:
        yield from _fields(ast.unparse(base))


def _declaration(value: ast.expr | None) -> tuple[str, dict[str, ast.expr]]:
    """The default and the metadata of a plain value, or of a call of `field`, `option` or `with_default`."""
    if not isinstance(value, ast.Call):
        return ast.unparse(value) if value else "", {}
    function, named = ast.unparse(value.func), {str(keyword.arg): keyword.value for keyword in value.keywords}
    named |= zip(["default", "help"] if function == "option" else ["name", "default"], value.args, strict=False)
    if isinstance(metadata := named.pop("metadata", None), ast.Dict):
        named |= zip(map(_value, metadata.keys), metadata.values, strict=True)
    return ast.unparse(named["default"]) if "default" in named else "", named


def _value(node: Any) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None


@cache
def _classes() -> dict[str, tuple[ast.ClassDef, dict[str, ast.expr]]]:
    found: dict[str, tuple[ast.ClassDef, dict[str, ast.expr]]] = {}
    for package, patterns in _SOURCES.items():
        folder = Path(getattr(find_spec(package), "origin", "")).parent
        for module in (_parse(file) for pattern in patterns for file in folder.glob(pattern)):
            found |= {node.name: (node, _constants(module)) for node in module.body if isinstance(node, ast.ClassDef)}
    return found


def _constants(module: ast.Module) -> dict[str, ast.expr]:
    return {ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)}


def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())
