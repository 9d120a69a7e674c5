"""Recipes as people write and save them."""

import os

import pytest

from trl_cgao.cli.options import parse_options
from trl_cgao.cli.training import option_classes

CLEAN = """\
output_dir: "2024"
learning_rate: 0.00005
max_steps: 1000
use_peft: true
eval_strategy: "no"
lr_scheduler_kwargs: {min_lr: 0.000001}
stakeholders: {"no": 0.1, "安全": 2}
"""


def options_of(tmp_path, text, encoding="utf-8"):
    (file := tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
    data, model, args = parse_options("dpo", ["--config", str(file)], *option_classes("dpo"))
    return data.listed_stakeholders(), model, args.to_dict()


@pytest.mark.parametrize(
    ("clean", "saved"),
    [
        ("output_dir", "\ufeffoutput_dir"),
        ("\n", "\r\n\r\n"),
        ("0.00005", "5e-5"),
        ("0.00005", "0,00005"),
        ("0.00005", "'5E-5'"),
        ("0.000001", "1e-6"),
        ("0.1", "1e-1"),
        ("1000", "1e3"),
        ("1000", "01000"),
        ('"', ""),
        ("true", "'Yes'"),
        ("learning_rate", "Learning-Rate "),
        ('"安全"', '" 安全 "'),
    ],
)
def test_a_recipe_as_saved_gives_the_options_of_the_clean_one(tmp_path, clean, saved):
    assert options_of(tmp_path, CLEAN.replace(clean, saved)) == options_of(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_steps: 5", r"(?s)`max_steps` is given twice.*line 8"),
        ("Max-Steps: 5", "line 8: `max_steps` is given twice"),
        ("seed: 1.5", "line 8: `seed` must be a whole number"),
        ("max_length: 1,024", "line 8: `max_length` must be a number"),
        ("seed: 10.000", "line 8: `seed` must be a whole number"),
        ("beta: false", "line 8: `beta` must be a number"),
        ("data: a.csv\ndataset_name: b.csv", "line 9: .*given twice"),
        ("beta:", "line 8: `beta` needs a value"),
        ("bf16: maybe", "line 8: .*maybe"),
        ("betta: 1", "line 8: There is no option `betta`. Did you mean `beta`"),
        ("config: other.yaml", "line 8: There is no option `config`"),
        ("\tseed: 1", r"(?s)not valid YAML.*line 8"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(ValueError, match=message) as error:
        options_of(tmp_path, CLEAN + line)
    assert "recipe.yaml" in str(error.value)


def test_utf_16_anchors_and_env_work(tmp_path, monkeypatch):
    monkeypatch.setenv("CGAO_EXAMPLE", "")
    text = (
        "env: {CGAO_EXAMPLE: 1}\nstakeholders:\n  a: &own {entitlement: 2, min_gain: 0.1}\n  b: {<<: *own, min_gain: 0}"
    )
    stakeholders, *_ = options_of(tmp_path, text, "utf-16")
    assert [(s.entitlement, s.min_gain) for s in stakeholders] == [(2, 0.1), (2, 0)]
    assert os.environ["CGAO_EXAMPLE"] == "1"


def test_null_infinity_and_numbered_keys_keep_their_meaning(tmp_path):
    text = "max_length: null\nrun_name:\nmax_grad_norm: .inf\nmodel_init_kwargs: {max_memory: {0: 1GB}}\n"
    stakeholders, _, args = options_of(tmp_path, text + "stakeholders: {2024: 1, 007: 1}")
    assert (args["max_length"], args["run_name"], args["max_grad_norm"]) == (None, None, float("inf"))
    assert args["model_init_kwargs"] == {"max_memory": {0: "1GB"}}
    assert [stakeholder.name for stakeholder in stakeholders] == ["2024", "007"]
