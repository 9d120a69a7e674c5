import argparse
import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from datasets import Dataset
from tiny import random_pairs

from trl_cgao.cli import SWEEP_METHODS, main
from trl_cgao.cli.help import COMMANDS, help_page, page_options

RECIPES = Path(__file__).parents[1] / "recipes"
PAGES = [*COMMANDS, *(f"sweep {method}" for method in SWEEP_METHODS)]


@pytest.fixture
def recipe(tiny_neo, tmp_path):
    rows = [row | {"stakeholder": ["[red]a", "b"][i % 2]} for i, row in enumerate(random_pairs(80))]
    Dataset.from_list(rows).to_json(tmp_path / "pairs.jsonl")
    (path := tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {tiny_neo}\noutput_dir: {tmp_path / 'out'}\ndataset_name: {tmp_path / 'pairs.jsonl'}\n"
        "test_fraction: 0.2\nuse_peft: true\nlearning_rate: 5e-3\nmax_steps: 3\nlogging_steps: 1\neval_strategy: no\n"
    )
    return path


def record_in(folder):
    return json.loads((folder / "cgao_run.json").read_text())


@pytest.mark.slow
def test_dpo_under_accelerate_launch(recipe, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "-m", "trl_cgao"]
    printed = subprocess.check_output(
        [*launch, "dpo", "--config", recipe, "--stakeholders", "{'[red]a': 3, b: 1}"], text=True
    )
    record = record_in(tmp_path / "out")
    assert record["history"][0]["cgao/weight/[red]a"] == 0.75
    assert record["history"][0]["learning_rate"] == 5e-3
    assert "step 3: loss" in printed
    (row,) = [line for line in printed.splitlines() if line.strip().startswith("[red]a")]
    assert f"{record['history'][-1]['test_cgao/gain/[red]a']:+.3f}" in row
    assert (tmp_path / "out" / "adapter_model.safetensors").exists()


def test_dpo_continues_from_the_sft_adapter(recipe, tiny_neo, tmp_path):
    main(["sft", f"--config={recipe}", "--output_dir", str(tmp_path / "sft")])
    for name, model in {"after_sft": tmp_path / "sft", "from_base": tiny_neo}.items():
        main(["dpo", f"--config={recipe}", f"--model_name_or_path={model}", f"--output_dir={tmp_path / name}"])
    after_sft, from_base = (record_in(tmp_path / name)["history"][0] for name in ("after_sft", "from_base"))
    assert after_sft["loss"] == pytest.approx(math.log(2))
    assert after_sft["logps/chosen"] > from_base["logps/chosen"]
    assert (
        json.loads((tmp_path / "after_sft" / "adapter_config.json").read_text())["base_model_name_or_path"] == tiny_neo
    )


def test_an_earlier_run_is_not_overwritten(recipe, tmp_path, capsys):
    main(["dpo", f"--config={recipe}"])
    with pytest.raises(SystemExit):
        main(["dpo", f"--config={recipe}"])
    assert "already holds a trained model" in capsys.readouterr().err
    main(["dpo", f"--config={recipe}", "--max_steps=5", "--save-total-limit", "none", "--resume_from_checkpoint=true"])
    assert record_in(tmp_path / "out")["step"] == 5


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ("", ["--fairnes_weight", "2"], "no option `fairnes_weight`. Did you mean `fairness_weight`?"),
        ("early_stopping_patience: 2", ["--eval_stratgy=steps"], "Did you mean `eval_strategy`?"),
        ("", ["--confgi", "other.yaml"], "Did you mean `config`?"),
        ("", ["--learning_rate=fast"], "invalid float value: 'fast'"),
        ("lerning_rate: 1", [], "Did you mean `learning_rate`?"),
        ("weighting: fair", [], "`weighting` must be one of"),
        ("stakeholders: [b]", [], "Unknown stakeholder '[red]a'"),
        ("stakeholders: ['[red]a', b, c]", [], "'c' has no usable row"),
        ("stakeholders: {b: lots}", [], "`entitlement` of 'b'"),
        ("", ["--data", "[{source: x.csv, stakholder: a}]"], "no option `stakholder`"),
        ("", ["--data", "missing.csv"], "missing.csv is no file"),
        ("", ["--resume_from_checkpoint", "true"], "no whole checkpoint"),
        ("a: [", [], "not valid YAML"),
    ],
)
def test_mistakes_stop_before_the_model_loads(recipe, capsys, line, flags, message):
    recipe.write_text(recipe.read_text() + line)
    with pytest.raises(SystemExit) as stop:
        main(["dpo", "--config", str(recipe), "--model_name_or_path", "/no/such/model", *flags])
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", ["gpt_neo_125m_cpu", "gpt_neo_1.3b", "t5_base"])
@pytest.mark.slow
def test_the_recipes_run_in_order_on_the_real_data_with_a_tiny_model(
    size, tiny_neo, tiny_t5, real_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    commands = ("reward", "dpo", "ppo") if "t5" in size else ("sft", "reward", "dpo", "ppo", "grpo")
    paths = [RECIPES / f"{command}_{size}.yaml" for command in commands]
    assert set(paths) == set(RECIPES.glob(f"*_{size}.yaml"))
    for path in paths:
        command, recipe = path.stem.partition("_")[0], yaml.safe_load(path.read_text())
        sources = [source if isinstance(source, dict) else {"source": source} for source in recipe["data"]]
        small = {"data": json.dumps([source | {"max_rows": 40} for source in sources]), "data_root": real_data}
        small |= {"validation_fraction": 0.1}
        small |= {"total_episodes": 16} if command == "ppo" else {"max_steps": 2}
        if not recipe["model_name_or_path"].startswith("runs/"):
            small["model_name_or_path"] = tiny_t5 if "t5" in size else tiny_neo
        main([command, f"--config={path}", *(f"--{name}={value}" for name, value in small.items())])
        assert Path(recipe["output_dir"], "adapter_model.safetensors").exists()


def test_a_recipe_names_any_kind_of_reward(tiny_neo, tmp_path, capsys):
    (tmp_path / "rewards.py").write_text(
        "def near(completions, size, **_):\n    return [abs(len(c) - s) for c, s in zip(completions, size)]\n"
    )
    Dataset.from_list([{"prompt": f"Say {i}", "size": i % 5} for i in range(40)]).to_json(tmp_path / "prompts.jsonl")
    stakeholders = {
        "exact": {"function": f"{tmp_path / 'rewards.py'}:near", "cost": True, "entitlement": 3},
        "polite": {"principle": "Be polite.", "judge": tiny_neo},
    }
    options = {"model_name_or_path": tiny_neo, "output_dir": tmp_path / "out", "data": tmp_path / "prompts.jsonl"}
    options |= {
        "stakeholders": json.dumps(stakeholders),
        "max_steps": 1,
        "max_completion_length": 6,
        "test_fraction": 0.1,
    }
    main(["grpo", *(f"--{name}={value}" for name, value in options.items())])
    assert record_in(tmp_path / "out")["mean_weights"] == {"exact": 0.75, "polite": 0.25}
    assert "held-out gain" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_compares_both_weightings_and_can_run_again(tiny_neo, tmp_path, capsys):
    for _ in range(2):
        main(["demo", f"--model_name_or_path={tiny_neo}", "--max_steps=2", f"--output_dir={tmp_path}"])
    results = json.loads((tmp_path / "demo.json").read_text())
    row = capsys.readouterr().out.rsplit("experts  ", 1)[1].splitlines()[0]
    assert all(f"{results[label]['test_cgao/gain/experts']:+.3f}" in row for label in ("uniform", "CGAO"))
    assert record_in(tmp_path)["options"]["weighting"] == "cgao"


@pytest.mark.parametrize(
    ("command", "has_accelerator", "is_tuned"),
    [
        *((command, False, True) for command in ("demo", "sft", "dpo", "reward", "grpo", "ppo", "evaluate")),
        *((f"{command} --use_cpu", True, True) for command in ("sft", "dpo", "sweep dpo")),
        ("evaluate", True, False),
    ],
)
def test_a_command_on_the_cpu_tunes_its_process(command, has_accelerator, is_tuned, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("trl_cgao.cli.process.has_accelerator", lambda: has_accelerator)
    monkeypatch.setattr("trl_cgao.cli.process.tune_cpu", lambda: calls.append(command))
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "--model_name_or_path=/no/such/model", f"--output_dir={tmp_path}"])
    assert calls == [command] * is_tuned


@pytest.fixture(params=PAGES)
def page(request):
    return request.param


@pytest.fixture
def parser(page, monkeypatch):
    """The parser that the command of a help page really uses."""
    parsers = []
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setattr(argparse.ArgumentParser, "print_help", lambda self: parsers.append(self))
        main([*("sweep dpo" if page == "sweep" else page).split(), "--help-all"])
    return parsers[0]


@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_is_a_short_page(page, flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*page.split(), "--output_dir=out", flag])
    printed = capsys.readouterr().out
    assert COMMANDS[page.split()[0]]["summary"] in printed
    assert re.findall(r"(?m)^  --(\w+)", printed) == list(page_options(page))
    assert ("--points" in printed, "--beta" in printed) == ("sweep" in page, page.endswith(("dpo", "grpo")))
    assert len(printed.splitlines()) < 90


def test_help_imports_no_heavy_library():
    code = f"""
import contextlib, sys, trl_cgao.cli
for page in {PAGES}:
    with contextlib.suppress(SystemExit):
        trl_cgao.cli.main([*page.split(), "--help"])
print(sys.modules.keys() & {{"torch", "transformers", "trl", "datasets", "numpy"}})
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.count("usage: trl-cgao") == len(PAGES)
    assert printed.endswith("set()\n")


def test_a_help_page_names_real_options_with_their_real_defaults(page, parser):
    real = vars(parser.parse_args(["folder"] if page == "report" else []))
    mentioned = set(re.findall(r"--(\w+)", help_page(page))) - {"help", "option"}
    assert mentioned <= real.keys()
    for name, option in page_options(page).items():
        assert option.get("default") == (None if real[name] == [] else real[name]), name
        if option.get("value") in ("N", "X") and "seed" not in name:
            assert "Raising it" in option["help"], name


@pytest.mark.parametrize("page", ["sft", "dpo", "reward", "ppo", "grpo", "evaluate"])
def test_a_help_page_names_the_real_choices(page, parser):
    actions = {action.dest: action for action in parser._actions}
    for name, option in page_options(page).items():
        if actions[name].choices:
            assert set(option["choices"]) == set(actions[name].choices), name
        elif "choices" in option:
            # The config checks this option itself.
            for choice in option["choices"]:
                parser.parse_args_into_dataclasses([f"--{name}={choice}"])
            with pytest.raises(ValueError, match="must be one of") as error:
                parser.parse_args_into_dataclasses([f"--{name}=unknown"])
            assert set(re.findall(r"'(\w+)'", str(error.value))) == {*option["choices"], "unknown"}


@pytest.mark.parametrize("page", COMMANDS)
def test_the_example_on_a_help_page_parses(page, parser):
    program, command, *argv = shlex.split(COMMANDS[page]["example"])
    assert (program, command) == ("trl-cgao", page)
    positionals = {"evaluate": ["runs/a", "runs/b"], "sweep": ["dpo"]}
    assert parser.parse_known_args(argv)[1] == positionals.get(page, [])


@pytest.mark.parametrize("page", COMMANDS)
def test_a_misspelt_flag_gets_a_suggestion(page, capsys):
    operands = {"sweep": ["dpo"], "report": ["folder"]}.get(page, [])
    with pytest.raises(SystemExit, match="2"):
        main([page, *operands, "--outptu" if page == "report" else "--outptu_dir=x"])
    assert "Did you mean `output" in capsys.readouterr().err


def test_help_all_explains_every_option(parser):
    assert [action.dest for action in parser._actions if not action.help] == []
    printed = parser.format_help()
    assert all(flag in printed for action in parser._actions for flag in action.option_strings)
