"""The real settings: for each, a model, its adapter, and the public pairs that it is trained and tested on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from trl_cgao.data import read_preferences
from trl_cgao.data.rows import ASSISTANT, Row
from trl_cgao.data.splits import prompt_lot

# Rows for `train`, `validation` and `test`.
Splits = dict[str, list[Row]]

FOLDS = 5
_SPLITS = ("train", "validation", "test")
_VALIDATION_FRACTION = 0.1


@dataclass(frozen=True)
class Model:
    """LoRA is on the `adapted` modules of the upper `layers`. The layers below them never change."""

    name: str
    layers: range
    adapted: tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    """`splits` takes the folder of the data and a seed. With `has_folds`, each seed tests on other prompts."""

    title: str
    model: Model
    splits: Callable[[str, int], Splits]
    seeds: int
    has_folds: bool
    options: dict = field(default_factory=dict)


def _un_votes(root: str, seed: int) -> Splits:
    return {split: _rows("un-votes", root, split) for split in _SPLITS}


def _opinion_qa(root: str, seed: int) -> Splits:
    """Outside the test split, Republicans keep their labels on a tenth of the questions."""

    def cut(rows: list[Row]) -> list[Row]:
        for_democrats = [row for row in rows if "Democrat" in row["preferences"]]
        return [
            row if prompt_lot(row, seed) < 0.1 else row | {"preferences": {"Democrat": row["preferences"]["Democrat"]}}
            for row in for_democrats
        ]

    splits = {split: _rows("opinionqa", root, split) for split in _SPLITS}
    return splits | {split: cut(splits[split]) for split in ("train", "validation")}


def _assistant(root: str, seed: int) -> Splits:
    files = [f"hh-rlhf/{part}-base/{name}" for part in ("helpful", "harmless") for name in _HH_FILES]
    rows = [row for file in files for row in _rows(file, root)]
    return _fold([*rows, *_rows("webgpt", root, stakeholder="webgpt")], seed)


def _mostly_harmless(root: str, seed: int) -> Splits:
    """The added rows are only for training, and leave out every dialogue that the other splits have."""
    splits = _assistant(root, seed)
    held_out = {_opening(row) for row in splits["validation"] + splits["test"]}
    known = {(row["prompt"], row["chosen"]) for row in splits["train"]}
    added = _rows("hh-rlhf/harmless-base/train_single_turn.jsonl.gz", root)
    added = [row for row in added if _opening(row) not in held_out and (row["prompt"], row["chosen"]) not in known]
    return splits | {"train": splits["train"] + added}


def _fold(rows: list[Row], fold: int) -> Splits:
    """HH-RLHF holds some dialogues at several lengths, so a dialogue's first turn decides its split."""
    splits: Splits = {split: [] for split in _SPLITS}
    for row in rows:
        position = (prompt_lot({"prompt": _opening(row)}, "fold") - fold / FOLDS) % 1
        is_held_out = position < 1 / FOLDS + _VALIDATION_FRACTION
        splits["test" if position < 1 / FOLDS else "validation" if is_held_out else "train"].append(row)
    return splits


def _opening(row: Row) -> str:
    return row["prompt"].partition(ASSISTANT)[0]


@cache
def _rows(source: str, root: str, split: str = "all", stakeholder: str | None = None) -> list[Row]:
    """Without the pairs that everyone calls a tie, on which nobody can gain."""
    rows, _ = read_preferences(source, split=split, data_root=root, stakeholder=stakeholder)
    return [row for row in rows if set(row["preferences"].values()) != {0.5}]


def _folds_of(source: str) -> Callable[[str, int], Splits]:
    return lambda root, seed: _fold(_rows(source, root), seed)


_HH_FILES = ("test.jsonl.gz", "train_sample500.jsonl")
_DISTILGPT2 = Model("distilbert/distilgpt2", range(3, 6), ("attn.c_attn", "attn.c_proj"))
_GPT_NEO = Model("EleutherAI/gpt-neo-125m", range(9, 12), ("v_proj", "mlp.c_proj"))
_ON_DIALOGUES = {"learning_rate": 2e-3, "max_length": 104}

SETTINGS = {
    "un_votes": Setting("UN votes", _DISTILGPT2, _un_votes, 5, False, {"learning_rate": 4e-3}),
    "opinion_qa": Setting("OpinionQA", _DISTILGPT2, _opinion_qa, 3, False, {"learning_rate": 2e-3}),
    "help_steer": Setting(
        "HelpSteer", _DISTILGPT2, _folds_of("helpsteer"), 3, True, _ON_DIALOGUES | {"max_length": 192}
    ),
    "assistant": Setting("HH-RLHF and WebGPT", _GPT_NEO, _assistant, FOLDS, True, _ON_DIALOGUES),
    "pku": Setting("PKU-SafeRLHF", _DISTILGPT2, _folds_of("pku-saferlhf-4k"), 3, True, _ON_DIALOGUES),
    "mostly_harmless": Setting("With 12,000 more harmless rows", _GPT_NEO, _mostly_harmless, 3, True, _ON_DIALOGUES),
}
