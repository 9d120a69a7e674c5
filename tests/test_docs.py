"""The Python examples in the docs run as written, with a tiny model in place of the pretrained one."""

import re
from pathlib import Path

from datasets import Dataset
from tiny import random_pairs

DOCS = Path(__file__).parents[1] / "docs"
# Later pages use what earlier ones saved.
PAGES = ["method.md", "dpo.md", "rewards.md", "online.md", "guarantees.md", "optimisation.md", "evaluation.md"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)


def test_the_examples_run(tiny_neo, tmp_path, monkeypatch):
    assert {page.name for page in DOCS.glob("*.md") if examples(page)} == set(PAGES)
    monkeypatch.chdir(tmp_path)
    rows = [row | {"stakeholder": ["helpful", "harmless"][i % 2]} for i, row in enumerate(random_pairs(80))]
    Dataset.from_list(rows).to_json("pairs.jsonl")
    for page in PAGES:
        for example in examples(DOCS / page):
            exec(example.replace("EleutherAI/gpt-neo-125m", tiny_neo), {})
    assert {path.parent.name for path in tmp_path.glob("runs/*/adapter_model.safetensors")} == {"dpo", "reward", "ppo"}
