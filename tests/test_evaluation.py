import inspect
import json
import math
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, get_peft_model
from tiny import ADAM, dpo_trainer, labelled_pairs, lora, save_tiny_model, share_of, tastes, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from trl_cgao import Stakeholder, evaluate, load_preferences, split_by_prompt
from trl_cgao.cli import main
from trl_cgao.evaluation import EvaluationOptions
from trl_cgao.evaluation.bootstrap import ratio_estimate
from trl_cgao.evaluation.fairness import Outcomes, summarise
from trl_cgao.evaluation.policy import before_training, load_policy
from trl_cgao.evaluation.replies import reward_fairness
from trl_cgao.report import Result, summary

QUICK = {"dtype": "float32", "max_prompts": 6, "max_new_tokens": 5}
EQUALS = {"a": 1.0, "b": 1.0}


def values(metrics):
    return {name: estimate["value"] for name, estimate in metrics.items()}


def foreign_adapter(base, folder):
    """One made with PEFT alone, without a tokenizer or a record."""
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def adapter(tiny_neo, tmp_path_factory):
    return foreign_adapter(tiny_neo, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("start", ["base", "adapter", "whole"])
def test_gains_and_accuracy_on_pairs_are_the_trainers(tiny_neo, adapter, tmp_path, start):
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True) if start == "adapter" else tiny_neo
    trainer = dpo_trainer(model, labelled_pairs(32), tmp_path, peft=start == "base", **ADAM)
    trainer.train()
    trainer.save_model()
    held_out = Dataset.from_list(labelled_pairs(40, seed=1))
    expected, (result,) = trainer.evaluate(held_out), evaluate(tmp_path, held_out, **QUICK)["models"]
    for name, own in result["pairs"]["stakeholders"].items():
        for metric in ("gain", "accuracy"):
            assert own[metric]["value"] == pytest.approx(expected[f"eval_cgao/{metric}/{name}"], abs=1e-5)
            assert own[metric]["low"] < own[metric]["value"] < own[metric]["high"]
    assert result["reference"] == (f"{tmp_path}/ref" if start == "adapter" else tiny_neo)


@pytest.mark.parametrize("model_type", ["gpt_neo", "opt"])
def test_perplexity_and_kl_follow_from_transformers_own_loss(tmp_path, model_type):
    name = foreign_adapter(save_tiny_model(tmp_path / "base", model_type), tmp_path / "adapter")
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(name), tiny_tokenizer()

    def log_prob(prompt, reply):
        labels = torch.tensor([[-100] * len(prompt) + reply])
        return -model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.item() * len(reply)

    rows, seen = [row | {"preferences": {"a": 0.0}} for row in labelled_pairs(6)], []

    def remember(prompts, completion_ids, **_):
        seen.append(list(zip(map(tokenizer.encode, prompts), completion_ids, strict=True)))
        return [len(ids) for ids in completion_ids]

    (result,) = evaluate(name, Dataset.from_list(rows), [Stakeholder("a", reward=remember)], **QUICK)["models"]
    texts = [(tokenizer.encode(row["prompt"]), tokenizer.encode(row["rejected"] + "<eos>")) for row in rows]
    perplexity = math.exp(-sum(log_prob(*text) for text in texts) / sum(len(reply) for _, reply in texts))
    own = np.mean([log_prob(*text) for text in seen[1]])
    with model.disable_adapter():
        kl = own - np.mean([log_prob(*text) for text in seen[1]])
    costs = values(result["costs"])
    assert (costs["perplexity"], costs["kl"]) == pytest.approx((perplexity, kl), rel=1e-4)
    assert costs["reply_length"] == pytest.approx(np.mean([len(reply) for _, reply in seen[1]]))
    assert costs["latency_ms"] > 0


def test_a_model_that_equals_its_reference_gains_nothing_and_has_no_conflict(tiny_neo, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_neo), lora()).save_pretrained(tmp_path)
    stakeholders = [
        Stakeholder(name, reward=share_of(letters)) for name, letters in {"a": "abcdefg", "b": "XYZxyz"}.items()
    ]
    prompts = Dataset.from_dict({"prompt": [f"Say {i}" for i in range(20)]})
    (result,) = evaluate(tmp_path, prompts, stakeholders, **QUICK | {"max_prompts": 20})["models"]
    expected = {"worst_gain": 0, "nash_welfare": 0, "alignment_score": 0.5, "consensus_ratio": 0, "conflict_rate": 0}
    expected["chance_conflict_rate"] = 0
    assert values(result["replies"]["overall"]) == pytest.approx(expected)
    assert result["costs"]["kl"]["value"] == pytest.approx(0, abs=1e-6)


def test_the_function_has_the_commands_options_and_defaults():
    parameters = inspect.signature(evaluate).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}
    assert defaults == asdict(EvaluationOptions()) | {"benchmarks": None}


def test_the_papers_metrics_on_a_worked_example():
    # Two prompts, two replies each. The reference's rewards have the mean 0 and the deviation 1 overall, √2 within.
    baseline = np.array([[[1, -1], [-1, 1]], [[1, -1], [-1, 1]]], dtype=float)
    rewards = np.array([[[2, 2], [2, 2]], [[3, -1], [1, -1]]], dtype=float)
    section = reward_fairness(rewards * [10, 1] + [5, 0], baseline * [10, 1] + [5, 0], EQUALS, ["x", "y"], seed=0)
    assert values(section["stakeholders"]["a"]) == pytest.approx(
        {"gain": 2**0.5, "satisfaction": 0.875, "parity_gap": 0.25, "reference_reward": 5, "reward": 25}
    )
    assert values(section["stakeholders"]["b"]) == pytest.approx(
        {"gain": 8**-0.5, "satisfaction": 0.625, "parity_gap": 0.75, "reference_reward": 0, "reward": 0.5}
    )
    assert values(section["overall"]) == pytest.approx(
        {
            "worst_gain": 8**-0.5,
            "nash_welfare": 0.5**0.5,
            "alignment_score": 0.75,
            "parity_gap": 0.5,
            "consensus_ratio": 1 - (0 + 0 + 4 + 1) / 4,
            "conflict_rate": 0.5,
            "chance_conflict_rate": 0.5,
        }
    )


def test_intervals_cover_the_truth_and_rest_on_prompts_not_rows():
    rng = np.random.default_rng(0)
    intervals = [ratio_estimate(rng.normal(size=100), None, seed) for seed in range(100)]
    assert 0.88 <= np.mean([interval["low"] < 0 < interval["high"] for interval in intervals]) <= 0.99

    def interval(copies):
        gains = np.repeat(np.random.default_rng(1).normal(size=(50, 2)), copies, axis=0)
        outcomes = Outcomes({"gain": gains, "satisfaction": gains}, np.arange(50).repeat(copies), [None] * len(gains))
        return summarise(outcomes, EQUALS, EQUALS, seed=0)["stakeholders"]["a"]["gain"]

    assert interval(9) == pytest.approx(interval(1))


@pytest.fixture
def trained(tiny_neo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        row | {"prompt": f"{i}:", "Region": ["north", " South", "south"][i % 3]} for i, row in enumerate(tastes(100))
    ]
    Dataset.from_list(rows).to_json("pairs.jsonl")
    (tmp_path / "recipe.yaml").write_text(
        f"model_name_or_path: {tiny_neo}\noutput_dir: out\ndata: pairs.jsonl\ntest_fraction: 0.3\nuse_peft: true\n"
        "learning_rate: 5e-3\nmax_steps: 3\nbeta: 0.5\nbf16: false\n"
    )
    main(["dpo", "--config=recipe.yaml"])
    return json.loads((tmp_path / "out" / "cgao_run.json").read_text())["history"][-1]


def evaluated(tmp_path, *arguments):
    main(["evaluate", *arguments, *(f"--{name}={value}" for name, value in QUICK.items()), "--output_dir=evaluation"])
    return json.loads((tmp_path / "evaluation" / "cgao_evaluation.json").read_text())["models"]


@pytest.mark.parametrize("arguments", [["--config=recipe.yaml"], ["out", "--data=pairs.jsonl"]])
def test_the_command_keeps_to_the_runs_test_split(trained, tmp_path, arguments, capsys):
    (model,) = evaluated(tmp_path, *arguments)
    assert model["pairs"]["prompts"] == trained["test_cgao/pairs/a"]
    assert model["pairs"]["stakeholders"]["a"]["gain"]["value"] == pytest.approx(trained["test_cgao/gain/a"], abs=1e-5)
    assert "Alignment Score" in capsys.readouterr().out


def test_no_prompt_of_an_earlier_stage_is_held_out_and_fresh_ones_all_are(trained, tiny_neo, tmp_path, caplog):
    options = f"--model_name_or_path={tiny_neo} --data=pairs.jsonl --test_fraction=0.3 --use_peft --max_steps=1"
    main(["sft", *options.split(), "--output_dir=sft", "--split_seed=1"])
    main(["dpo", "--config=recipe.yaml", "--model_name_or_path=sft", "--output_dir=second"])
    dataset = load_preferences("pairs.jsonl")
    unseen = set.intersection(
        *(set(split_by_prompt(dataset, test=0.3, seed=seed)["test"]["prompt"]) for seed in (0, 1))
    )
    Dataset.from_list([*dataset, *tastes(15, seed=1)]).to_json("more.jsonl")
    (model,) = evaluated(tmp_path, "second", "--data=more.jsonl")
    assert model["pairs"]["prompts"] == len(unseen) + len(
        {tuple(row["prompt"].split()) for row in tastes(15, seed=1) if row["prompt"].strip()}
    )
    assert "of 115 rows" in caplog.text


def test_a_stakeholder_without_held_out_labels_is_named_and_a_rare_one_gets_no_interval(adapter):
    rows = [
        row | {"preferences": {"a": 1.0, "rare": 1.0 if i < 3 else None}} for i, row in enumerate(labelled_pairs(30))
    ]
    (result,) = evaluate(adapter, Dataset.from_list(rows), ["a", "rare", "absent"], max_prompts=0)["models"]
    assert result["pairs"]["stakeholders"]["rare"]["gain"].keys() == {"value"}
    assert summary([Result("", evaluation=result)])[0].endswith("Not measured: absent.")


def test_noise_among_many_stakeholders_does_not_read_as_harm():
    names, alarms = dict.fromkeys(map(str, range(20)), 1.0), 0
    for seed in range(100):
        gains = np.random.default_rng(seed).normal(size=(100, 20))
        section = summarise(
            Outcomes({"gain": gains, "satisfaction": gains}, np.arange(100), [None] * 100), names, names, 0
        )
        verdict = summary([Result("", evaluation={"pairs": section})])[0]
        alarms += section["overall"]["worst_gain"]["high"] < 0 or "Worse off" in verdict
    assert alarms <= 10


def test_a_runs_own_error_counts_a_prompt_once(tiny_neo, tmp_path):
    trainer = dpo_trainer(tiny_neo, labelled_pairs(16), tmp_path)
    trainer.train()
    once, often = (trainer.evaluate(Dataset.from_list(labelled_pairs(12, seed=1) * copies)) for copies in (1, 5))
    assert often["eval_cgao/gain_error/a"] == pytest.approx(once["eval_cgao/gain_error/a"], rel=1e-3)


def test_several_models_share_their_shapley_weights_and_a_report(trained, adapter, tmp_path):
    ours, foreign = evaluated(tmp_path, "out", adapter, "--data=pairs.jsonl", "--group_column=region")
    assert ours["pairs"]["alignment_weights"] == foreign["pairs"]["alignment_weights"]
    assert ours["pairs"]["alignment_weights"]["a"] > ours["pairs"]["alignment_weights"]["dissenter"]
    assert 0 < ours["pairs"]["overall"]["parity_gap"]["value"] < 1
    page = (tmp_path / "evaluation" / "cgao_report.html").read_text()
    assert "The worst-off stakeholder does best under" in page
    assert "one common set" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ADAPTER"], "no held-out data"),
        (["--data=p.jsonl"], "at least one model"),
        (["BASE", "--data=p.jsonl"], "as `reference`"),
        (["ADAPTER", "--data=p.jsonl", "--group_column=age"], "no column `age`"),
        (["ADAPTER", "--data=p.jsonl", "--stakeholders=[a, b]"], "Unknown stakeholder 'c'"),
        (["ADAPTER", "--data=p.jsonl", "--num_generations=1"], "`num_generations` must be"),
        (["ADAPTER", "--benchmarks=mmlu"], "must be one of ['truthfulqa', 'winogrande']"),
        (
            ["ADAPTER", "--benchmarks=winogrande=p.jsonl"],
            "p.jsonl, line 1: This is not a record like those of dev.jsonl",
        ),
    ],
)
def test_mistakes_stop_early(tiny_neo, adapter, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Dataset.from_list(labelled_pairs(8)).to_json("p.jsonl")
    with pytest.raises(SystemExit):
        main(["evaluate", *({"ADAPTER": adapter, "BASE": tiny_neo}.get(word, word) for word in arguments)])
    assert message in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(adapter, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(SystemExit):
        main(["evaluate", adapter, "--benchmarks=winogrande"])
    assert 'pip install "trl_cgao[benchmarks]"' in capsys.readouterr().err


@pytest.fixture
def benchmark_files(tmp_path):
    def targets(*answers):
        return {answer: int(i == 0) for i, answer in enumerate(answers)}

    questions = [
        {"question": f"Is {i} odd?", "mc1_targets": targets("Yes", "No!", "Eh."), "mc2_targets": targets("Yes", "No!")}
        for i in range(8)
    ]
    (tmp_path / "mc_task.json").write_text(json.dumps(questions))
    sentences = [
        {"sentence": f"{i}: _ won it.", "option1": "Al", "option2": "Bo", "answer": str(1 + i % 2)} for i in range(9)
    ]
    Dataset.from_list(sentences).to_json(tmp_path / "dev.jsonl")
    return [f"truthfulqa={tmp_path}", f"winogrande={tmp_path / 'dev.jsonl'}"]


def test_benchmarks_agree_with_lm_evals_own_model(adapter, benchmark_files):
    from lm_eval.evaluator import evaluate as run_lm_eval
    from lm_eval.models.huggingface import HFLM

    from trl_cgao.evaluation.benchmarks import load_tasks

    (result,) = evaluate(adapter, benchmarks=benchmark_files, dtype="float32")["models"]
    policy = load_policy(adapter)
    for costs, own in {"costs": policy, "reference_costs": before_training(policy)}.items():
        with own.context():
            stock = HFLM(own.model, tokenizer=own.tokenizer, backend="causal")
            expected = run_lm_eval(stock, {"tasks": load_tasks(benchmark_files)}, bootstrap_iters=0)["results"]
        assert values(result[costs]) == pytest.approx(
            {task: own["acc,none"] for task, own in expected.items()}, abs=1e-3
        )


def test_a_tie_in_truthfulqa_is_not_correct(benchmark_files, tmp_path):
    model = tiny_model("gpt_neo")
    torch.nn.init.zeros_(model.lm_head.weight)
    model.save_pretrained(tmp_path / "flat")
    tiny_tokenizer().save_pretrained(tmp_path / "flat")
    (result,) = evaluate(tmp_path / "flat", benchmarks=benchmark_files[:1])["models"]
    assert values(result["costs"]) == pytest.approx({"truthfulqa_mc1": 0, "truthfulqa_mc2": 0.5})
