"""Moving rows into and out of Arrow without changing them. Both `datasets` and Parquet are built on Arrow.

Arrow gives all values of a column one type. It therefore pads each nested record with the keys of all the others, puts
keys in one order, and turns 1 into 1.0 if the column also has 2.5. A chat template would write all those changes into
the text that the model is trained on.
"""

import json
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import datasets
import pyarrow

from ..names import folded
from .rows import Records, check_no_repeat

BATCH_SIZE = 256

Restore = Callable[[Any], Any]


class ExactJson(datasets.Json):
    """A JSON column that keeps numbers exact. The reader in `datasets` turns 0.3 into 0.30000000000000004."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def exact_dataset(columns: dict[str, list]) -> datasets.Dataset:
    """Make a data set that returns exactly these values. Columns that Arrow would change are stored as JSON."""
    as_json = {name: _json_array(values) for name, values in columns.items() if not _have_one_type(values)}
    dataset = datasets.Dataset.from_dict(columns | as_json)
    for name in as_json:
        dataset = dataset.cast_column(name, ExactJson())
    return dataset


def arrow_records(schema: pyarrow.Schema, batches: Iterable[Any], wanted: Collection[str]) -> Records:
    """Read the rows of Arrow batches. Nulls in nested records are removed, because they cannot be told from padding.

    A null is kept if one of the `wanted` columns names it, as `votes.legal` does, since it is then an empty cell.
    """
    check_no_repeat(schema.names, "it has the column")
    restorers = _restorers(schema, "", set(map(folded, wanted)))
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
    return ((f"row {number}", _restored(row, restorers)) for number, row in enumerate(rows, start=1))


def _have_one_type(values: list) -> bool:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) != 1:
        return not kinds
    if kinds == {int}:
        return all(value is None or value.bit_length() < 64 for value in values)
    if kinds == {list}:
        return _have_one_type(list(chain.from_iterable(filter(None, values))))
    if kinds == {dict}:
        records = [value for value in values if value is not None]
        keys, *other_keys = set(map(tuple, records))
        if other_keys or not keys:
            return False
        return all(_have_one_type([record[key] for record in records]) for key in keys)
    return True


def _json_array(values: list) -> pyarrow.Array:
    texts = [None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values]
    return pyarrow.array(texts, pyarrow.json_())


def _restorers(fields: Iterable[pyarrow.Field], prefix: str, wanted: set[str]) -> dict[str, Restore]:
    found = {field.name: _restorer(field.type, prefix + folded(field.name), wanted) for field in fields}
    return {name: restore for name, restore in found.items() if restore}


def _restorer(kind: pyarrow.DataType, path: str, wanted: set[str]) -> Restore | None:
    """A function that undoes Arrow's changes to a value of this type, or None if Arrow makes none."""
    if isinstance(kind, pyarrow.JsonType):
        return json.loads
    if isinstance(kind, pyarrow.StructType):
        restorers = _restorers(kind, f"{path}.", wanted)
        kept = {field.name for field in kind if f"{path}.{folded(field.name)}" in wanted}
        return lambda record: _restored({k: v for k, v in record.items() if v is not None or k in kept}, restorers)
    is_list = isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)
    if is_list and not isinstance(kind, pyarrow.MapType) and (restore := _restorer(kind.value_type, path, wanted)):
        return lambda items: [None if item is None else restore(item) for item in items]
    return None


def _restored(record: dict[str, Any], restorers: dict[str, Restore]) -> dict[str, Any]:
    for name, restore in restorers.items():
        if record.get(name) is not None:
            record[name] = restore(record[name])
    return record
