"""Hashes of the prompts that a model has seen, so that `evaluate` can leave them out."""

from collections.abc import Iterable
from pathlib import Path

from datasets import Dataset

from ..data.splits import prompt_hashes
from ..records import read_record, write_record

# Trainers upload no file whose name starts with an underscore.
_FILE = "_cgao_prompts.json"


def remember_prompts(splits: dict[str, Dataset], started_from: str, output_dir: str) -> None:
    """Validation prompts count as seen, since they can steer training. So do those of the stage before."""
    seen = seen_by([started_from]).union(*(prompt_hashes(splits[name]) for name in splits if name != "test"))
    write_record({"hashes": " ".join(map(str, sorted(seen)))}, Path(output_dir, _FILE))


def seen_by(models: Iterable[str]) -> set[int]:
    """Those of a checkpoint are in its run's folder."""
    folders = (path.parent if path.name.startswith("checkpoint-") else path for path in map(Path, models))
    files = filter(Path.is_file, (folder / _FILE for folder in folders))
    return {int(word) for file in files for word in read_record(file)["hashes"].split()}
