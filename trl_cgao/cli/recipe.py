"""YAML as people write it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

_TAG = "tag:yaml.org,2002:"


class Entry(NamedTuple):
    """One option of a recipe.

    Attributes:
        text: The value as it was written, if it is no list or mapping.
        place: Its file and line.
    """

    value: Any
    text: str | None
    place: str


class _Loader(yaml.SafeLoader):
    """A key such as `no` or `007` stays text, since it may be a name, and `5e-5` is a number."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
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


def read_recipe(file: str) -> dict[str, Entry]:
    """The entries under their options' names, whatever their letter case and with dashes for underscores."""
    try:
        with Path(file).open("rb") as stream:
            loader = _Loader(stream)
            if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
                raise ValueError(f"{file} must map options to values, with one `name: value` on each line.")
            values = loader.construct_document(root)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error
    entries: dict[str, Entry] = {}
    for key, node in {key.value: node for key, node in root.value}.items():
        name, place = key.lower().replace("-", "_"), f"{file}, line {node.start_mark.line + 1}"
        if name in entries:
            raise ValueError(f"{place}: `{name}` is given twice.")
        entries[name] = Entry(values.get(key), node.value if isinstance(node, yaml.ScalarNode) else None, place)
    return entries


def structured(name: str, value: Any) -> Any:
    """The list or mapping that a flag's `value` spells, or else `value`."""
    try:
        return yaml.load(value, _Loader) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except yaml.YAMLError as error:
        raise ValueError(f"`{name}` is not valid YAML: {error}") from error
