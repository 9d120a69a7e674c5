"""The examples in the README and the docs run as written, with a tiny model in place of the pretrained one."""

import json
import re
import shlex
from pathlib import Path

import pytest
from datasets import Dataset
from tiny import lora, random_pairs, tiny_model, tiny_tokenizer

from trl_cgao.cli import main
from trl_cgao.cli.data_options import DataOptions
from trl_cgao.cli.demo import DemoOptions
from trl_cgao.cli.model_options import ModelOptions
from trl_cgao.cli.options import parse_options
from trl_cgao.cli.sft import SFTOptions
from trl_cgao.cli.training import option_classes

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
ALL_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
# Later pages use what earlier ones saved.
PAGES = [
    "method.md",
    "dpo.md",
    "rewards.md",
    "online.md",
    "guarantees.md",
    "optimisation.md",
    "evaluation.md",
    "extending.md",
]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.DOTALL)


def commands(page):
    """The arguments of each `trl-cgao` command in its shell examples."""
    lines = "".join(examples(page, "bash")).replace("\\\n", "").splitlines()
    found = (re.search(r"(?:trl-cgao|-m trl_cgao) (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [row | {"stakeholder": ["helpful", "harmless"][i % 2]} for i, row in enumerate(random_pairs(80))]
    (pairs := Dataset.from_list(rows)).to_json("pairs.jsonl")
    pairs.to_csv("pairs.csv")
    return pairs


@pytest.mark.slow
def test_the_examples_run(tiny_neo, pairs, tmp_path):
    assert {page.name for page in ALL_PAGES if examples(page)} == set(PAGES)
    for page in PAGES:
        for example in examples(DOCS / page):
            exec(example.replace("EleutherAI/gpt-neo-125m", tiny_neo), {})
    assert {path.parent.name for path in tmp_path.glob("runs/*/adapter_model.safetensors")} == {"dpo", "reward", "ppo"}


@pytest.mark.parametrize("page", [ROOT / "README.md", DOCS / "from-trl-ppo.md"], ids=lambda page: page.name)
def test_a_script_runs_after_its_diff(page, tiny_neo, pairs):
    (diff,) = examples(page, "diff")
    script = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    names = {"model": tiny_neo, "policy": tiny_model("gpt_neo"), "tokenizer": tiny_tokenizer(), "lora": lora()}
    names |= {
        "pairs": pairs.take(8),
        "prompts": pairs,
        "reward_model": lambda completions, **_: list(map(len, completions)),
    }
    exec(script.replace("10_000", "8"), names)
    assert names["trainer"].state.global_step == names["trainer"].state.max_steps > 0


@pytest.mark.slow
def test_the_readmes_command_for_ones_own_data_runs(pairs, tmp_path):
    (argv,) = [argv for argv in commands(ROOT / "README.md") if "pairs.csv" in argv]
    main([*argv, "--max_steps=1"])
    assert (tmp_path / "runs/mine/cgao_report.html").exists()
    assert json.loads((tmp_path / "runs/mine/cgao_row_format.json").read_text())["style"] == "chat"


def test_the_other_commands_and_recipe_fragments_have_valid_options(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [argv for page in ALL_PAGES for argv in commands(page)]
    for number, fragment in enumerate(text for page in ALL_PAGES for text in examples(page, "yaml")):
        (recipe := tmp_path / f"{number}.yaml").write_text(fragment)
        lines.append(["ppo", "--config", str(recipe)])
    training = [argv for argv in lines if argv[0] not in ("evaluate", "report", "sweep")]
    assert len(training) > 10
    others = {"demo": [DemoOptions], "sft": [DataOptions, ModelOptions, SFTOptions]}
    for command, *argv in training:
        parse_options(command, argv, *others.get(command) or option_classes(command))


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
