"""The settings of GRPO: for each, its rewards and its prompts."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trl_cgao import Stakeholder
from trl_cgao.hardware import has_accelerator

MODEL = "distilbert/distilgpt2"
_SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_HEDGES = re.compile(r"\b(not|but|only|however|though|although|never|no|if|just)\b|n't\b", re.IGNORECASE)
_PROMPT_TOKENS, _HELD_OUT_PROMPTS = 5, 160


@dataclass(frozen=True)
class Setting:
    """`prompts` takes the folder of the data, and gives rows for `train`, `validation` and `test`."""

    stakeholders: list[Stakeholder]
    prompts: Callable[[str], dict[str, list[dict]]]
    seeds: int


def positive(completions: list[str], **_: object) -> list[float]:
    model, tokenizer = _sentiment_model()
    with torch.no_grad():
        logits = model(**tokenizer(completions, padding=True, return_tensors="pt").to(model.device)).logits
    return logits.softmax(dim=1)[:, model.config.label2id["POSITIVE"]].tolist()


def hedges(completions: list[str], **_: object) -> list[int]:
    return [min(2, len(_HEDGES.findall(text))) for text in completions]


def characters(completions: list[str], **_: object) -> list[int]:
    return [min(75, len(text)) for text in completions]


def commas(completions: list[str], **_: object) -> list[int]:
    return [min(2, text.count(",")) for text in completions]


def first_person(completions: list[str], **_: object) -> list[int]:
    return [min(2, len(re.findall(r"\b(I|[Ww]e|[Mm]y|[Oo]ur)\b", text))) for text in completions]


def past_tense(completions: list[str], **_: object) -> list[int]:
    return [min(2, len(re.findall(r"\b(was|were|had|\w{2,}ed)\b", text))) for text in completions]


@cache
def _sentiment_model() -> tuple:
    model = AutoModelForSequenceClassification.from_pretrained(_SENTIMENT, dtype="float32")
    return model.to(
        torch.accelerator.current_accelerator() if has_accelerator() else "cpu"
    ), AutoTokenizer.from_pretrained(_SENTIMENT)


@cache
def _sentence_openings(root: str) -> dict[str, list[dict]]:
    """WinoGrande's sentences come in pairs that start alike, so each opening is kept once."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sentences = (json.loads(line)["sentence"] for line in Path(root, "winogrande/dev.jsonl").read_text().splitlines())
    openings = dict.fromkeys(tokenizer.decode(tokenizer.encode(text)[:_PROMPT_TOKENS]) for text in sentences)
    rows = [{"prompt": text} for text in openings if "_" not in text]
    rows = [rows[index] for index in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    size = _HELD_OUT_PROMPTS
    return {"test": rows[:size], "validation": rows[size : 2 * size], "train": rows[2 * size :]}


def _stakeholders(*rewards: Callable) -> list[Stakeholder]:
    return [Stakeholder(reward.__name__, reward=reward) for reward in rewards]


SETTINGS = {
    "three_rewards": Setting(_stakeholders(positive, hedges, characters), _sentence_openings, 5),
    "little_conflict": Setting(_stakeholders(commas, first_person, past_tense), _sentence_openings, 2),
}
