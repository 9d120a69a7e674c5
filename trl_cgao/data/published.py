"""The public data sets that are known by name, and the forms in which they were published."""

from collections.abc import Mapping
from typing import Any

from .columns import Columns

_HH_PARTS = ("helpful-base", "helpful-online", "helpful-rejection-sampled", "harmless-base")
# One more folder of HH-RLHF. Its transcripts have no second reply, so it is not read.
HH_WITHOUT_PAIRS = "red-team-attempts"
# WebGPT's own repository holds only a loading script, which `datasets` no longer runs.
_WEBGPT_PARQUET = "hf://datasets/openai/webgpt_comparisons@refs/convert/parquet/default/train/0000.parquet"

# For each known name, the arguments with which `datasets.load_dataset` loads it.
HUB_SOURCES = {
    **{f"hh-rlhf/{part}": {"path": "Anthropic/hh-rlhf", "data_dir": part} for part in _HH_PARTS},
    "webgpt": {"path": "parquet", "data_files": _WEBGPT_PARQUET},
    "pku-saferlhf": {"path": "PKU-Alignment/PKU-SafeRLHF"},
    "helpsteer": {"path": "nvidia/HelpSteer"},
}

_HH_BASE = ["hh-rlhf/helpful-base", "hh-rlhf/harmless-base"]
_ALIASES = {
    "hh-rlhf": _HH_BASE,
    "anthropic/hh-rlhf": _HH_BASE,
    **{f"anthropic/hh-rlhf/{part}": [f"hh-rlhf/{part}"] for part in _HH_PARTS},
    "openai/webgpt_comparisons": ["webgpt"],
    "pku-alignment/pku-saferlhf": ["pku-saferlhf"],
    "nvidia/helpsteer": ["helpsteer"],
}

_HELPSTEER_ATTRIBUTES = ("helpfulness", "correctness", "coherence", "complexity", "verbosity")
# For each published data set, the columns by which it is recognised, and how they are read.
_FORMS = [
    (
        {"question", "answer_0", "answer_1", "score_0", "score_1"},
        Columns("question.full_text", "answer_0", "answer_1", scores={"webgpt": ("score_0", "score_1")}),
    ),
    (
        {"prompt", "response_0", "response_1", "better_response_id", "safer_response_id"},
        Columns(
            chosen="response_0",
            rejected="response_1",
            winners={"helpful": "better_response_id", "harmless": "safer_response_id"},
        ),
    ),
    ({"prompt", "response", *_HELPSTEER_ATTRIBUTES}, Columns(ratings={name: name for name in _HELPSTEER_ATTRIBUTES})),
]
PUBLISHED_COLUMNS = [columns for _, columns in _FORMS]


def known_parts(name: str) -> list[str]:
    """The keys of `HUB_SOURCES` that `name` stands for, if any."""
    return [name.lower()] if name.lower() in HUB_SOURCES else _ALIASES.get(name.lower(), [])


def hh_stakeholder(folder: str) -> str | None:
    """The stakeholder whose labels a folder holds, if the folder has the name of a part of HH-RLHF."""
    return folder.partition("-")[0] if folder in _HH_PARTS else None


def published_columns(record: Any) -> Columns | None:
    """The columns of the published form that `record` has, if it has one."""
    names = set(record) if isinstance(record, Mapping) else set()
    return next((columns for required, columns in _FORMS if required <= names), None)


def flatten_webgpt(record: Any) -> Any:
    """OpenAI's own file has a list of two answers on each line. The hub's form has both in one record."""
    is_two = isinstance(record, list) and len(record) == 2
    if not (is_two and all(isinstance(one, Mapping) and {"question", "answer", "score"} <= set(one) for one in record)):
        return record
    answers = {f"{key}_{side}": one[key] for side, one in enumerate(record) for key in ("answer", "score")}
    return {"question": record[0]["question"], **answers}
