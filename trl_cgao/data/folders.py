"""Choosing the files to read from a folder.

Nothing is skipped silently: a file that might hold data is read, left out because it is named as another split, or
refused.
"""

import logging
import re
from collections import Counter
from pathlib import Path

from .files import FORMATS, is_data_file, name_without_gz
from .published import HH_WITHOUT_PAIRS, hh_stakeholder

logger = logging.getLogger(__name__)

_SPLIT_WORDS = {"test": "test"} | dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation")
# The files that operating systems, Python and Excel leave in a folder.
_HIDDEN = re.compile(r"\.|~\$|__\w+$|(thumbs\.db|desktop\.ini)$", re.IGNORECASE)
_DOCUMENT = re.compile(r"readme|licen[cs]e|\.md$", re.IGNORECASE)


def data_files(path: Path, split: str) -> list[Path]:
    """The file itself, or a folder's data files. Those named as test or validation data are not in `train`."""
    if not path.is_dir():
        return [path]
    if (path / "dataset_info.json").exists() or (path / "dataset_dict.json").exists():
        raise ValueError(f"{path} is a saved `datasets` folder. Open it with `load_from_disk`, or save it as Parquet.")
    entries = [entry for entry in sorted(path.iterdir()) if _may_hold_data(entry)]
    files = [entry for entry in entries if is_data_file(entry) and not entry.is_dir()]
    hh_parts = [entry for entry in entries if hh_stakeholder(entry.name) and entry.is_dir()]
    accounted_for = {*files, *hh_parts, path / HH_WITHOUT_PAIRS}
    if unread := [entry.name + "/" * entry.is_dir() for entry in entries if entry not in accounted_for]:
        raise ValueError(
            f"{path} also holds {unread}, which would not be read: only its own files of the types {FORMATS} are. "
            "Move those away or convert them, or give each file or subfolder to read as a source of its own."
        )
    selected = [file for part in hh_parts for file in data_files(part, split)]
    own = [file for file in files if split == "all" or split == _split_of(file)]
    stems = Counter(name_without_gz(file).stem for file in own)
    if copies := [stem for stem, count in stems.items() if count > 1]:
        raise ValueError(f"{path} holds {copies[0]!r} in several formats. Keep one, or its rows would count twice.")
    # A folder with all three splits is meant to be read one split at a time.
    if split == "train" and len(splits_in(path)) < 3 and (held_out := [file.name for file in files if file not in own]):
        logger.warning("%s: left out %s, which are named as test or validation data.", path, held_out)
    selected += own
    if not selected:
        held = sorted(entry.name for entry in path.iterdir())
        raise ValueError(f"{path} holds no data file for the split {split!r}. It holds {held}.")
    return selected


def splits_in(path: Path) -> set[str]:
    """The splits that the names of a folder's own data files give."""
    files = (
        [entry for entry in path.iterdir() if _may_hold_data(entry) and is_data_file(entry)] if path.is_dir() else []
    )
    return set(map(_split_of, files))


def _may_hold_data(entry: Path) -> bool:
    if _HIDDEN.match(entry.name):
        return False
    if entry.is_dir():
        return any(map(_may_hold_data, entry.iterdir()))
    return is_data_file(entry) or not (_DOCUMENT.search(entry.name) or entry.stat().st_size == 0)


def name_without_split(file: str) -> tuple[str, ...]:
    """The words of a file's name, without its split and its shard number."""
    return tuple(word for word in _words_of(Path(file)) if word not in (*_SPLIT_WORDS, "train"))


def _words_of(file: Path) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"-\d+-of-\d+.*", "", name_without_gz(file).stem))


def _split_of(file: Path) -> str:
    """The split that the last word of a file's name gives, as in `pairs_test.csv` or `test-00000-of-00002.parquet`."""
    *others, last = _words_of(file) or [""]
    if last not in _SPLIT_WORDS and _SPLIT_WORDS.keys() & others:
        raise ValueError(
            f"The name of {file} leaves open whether it is held-out data. Rename it, or set `split` to `all`."
        )
    return _SPLIT_WORDS.get(last, "train")
