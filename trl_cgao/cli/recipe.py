"""Reads recipes: YAML files that give a command's options."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

_TAG = "tag:yaml.org,2002:"


class RecipeEntry(NamedTuple):
    """One option of a recipe.

    Attributes:
        value: The value as YAML reads it.
        text: The value as it was written. It is None for a list or a mapping.
        location: The file and the line, for error messages.
    """

    value: Any
    text: str | None
    location: str


class _Loader(yaml.SafeLoader):
    """Avoids three surprises of YAML.

    A key such as `no` or `007` stays text, since it may be a stakeholder's name. A repeated key is an error. And `5e-5`
    is a number, although it has no decimal point.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                key.value = key.value.strip()
                key.tag = key.tag if re.fullmatch(r"0|[1-9]\d*", key.value) else f"{_TAG}str"
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789"))


def read_recipe(file: str) -> dict[str, RecipeEntry]:
    """Return a recipe's entries by option name. Names are put in lower case, and dashes become underscores."""
    try:
        with Path(file).open("rb") as stream:
            loader = _Loader(stream)
            if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
                raise ValueError(f"{file} must map options to values, with one `name: value` on each line.")
            values = loader.construct_document(root)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error
    entries: dict[str, RecipeEntry] = {}
    for key, node in {key.value: node for key, node in root.value}.items():
        name, location = key.lower().replace("-", "_"), f"{file}, line {node.start_mark.line + 1}"
        if name in entries:
            raise ValueError(f"{location}: `{name}` is given twice.")
        entries[name] = RecipeEntry(
            values.get(key), node.value if isinstance(node, yaml.ScalarNode) else None, location
        )
    return entries


def parse_inline_yaml(name: str, value: Any) -> Any:
    """If the option `name` was given as text like `[a, b]` or `{a: 1}`, parse it. Return other values unchanged."""
    try:
        return yaml.load(value, _Loader) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except yaml.YAMLError as error:
        raise ValueError(f"`{name}` is not valid YAML: {error}") from error
