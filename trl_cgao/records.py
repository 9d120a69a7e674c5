"""The JSON files that runs, evaluations and sweeps leave behind."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
RUN_FILE = "cgao_run.json"
EVALUATION_FILE = "cgao_evaluation.json"
SWEEP_FILE = "cgao_sweep.json"
REPORT_FILE = "cgao_report.html"
# How many prompts a record shows with their replies.
SAMPLES = 4

Record = dict[str, Any]


def write_record(record: Record, file: str | os.PathLike) -> Record:
    """Save `record` as JSON, with the format version, and return it as it will be read back."""
    # JSON has no NaN or infinity, which the gradient norm of a skipped step can be.
    text = json.dumps({"format_version": FORMAT_VERSION} | record, default=float)
    saved = json.loads(text, parse_constant=lambda _: None)
    write_whole(json.dumps(saved, indent=1, ensure_ascii=False) + "\n", file)
    return saved


def read_record(file: str | os.PathLike) -> Record:
    try:
        record = json.loads(Path(file).read_bytes())
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not a record of trl_cgao: {error!r}.") from error
    check_version(version, FORMAT_VERSION, file)
    return record


def run_of(folder: str | os.PathLike) -> Record | None:
    """The record of the run that saved `folder`, or None if there is none."""
    return read_record(file) if (file := Path(folder, RUN_FILE)).is_file() else None


def check_version(version: int, newest: int, file: str | os.PathLike) -> None:
    if version > newest:
        raise ValueError(f"{file} has format version {version}. Upgrade trl_cgao to read it.")


def digest(value: Any) -> str:
    """A hash of `value`, by which it can be recognised later without being stored."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def write_whole(text: str, file: str | os.PathLike) -> None:
    """Write a file atomically, so that an interrupted write leaves the earlier file as it was."""
    unfinished = Path(f"{file}.part")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(file)


def sample_of(prompt: Any, reply: Any, reference_reply: Any = None, **more: Any) -> Record:
    """Turn a prompt and its replies, each a text or a list of messages, into the texts that a record shows."""
    if not isinstance(prompt, str):
        prompt = "\n\n".join(f"{turn['role']}: {turn.get('content')}" for turn in prompt)
    replies = {
        key: text if isinstance(text, str) else "\n\n".join(str(turn.get("content")) for turn in text)
        for key, text in {"reply": reply, "reference_reply": reference_reply}.items()
        if text is not None
    }
    return {"prompt": prompt, **replies, **more}
