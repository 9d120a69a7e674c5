import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import IA3Config
from tiny import (
    ADAM,
    dpo_trainer,
    labelled_pairs,
    logged,
    lora,
    random_pairs,
    relative_error,
    tastes,
    trainable,
    update_of,
)
from trl import DPOConfig

from trl_cgao import CGAODPOConfig, CGAODPOTrainer, Stakeholder


def weights_of(trainer):
    return np.array([logged(trainer, f"cgao/weight/{name}") for name in trainer.stakeholder_names]).T


@pytest.mark.slow
def test_the_dissenter_gains_by_default_and_loses_under_uniform_weights(tiny_neo, tmp_path):
    def held_out(weighting, seed):
        options = ADAM | {"per_device_train_batch_size": 16, "beta": 0.5, "lr_scheduler_type": "linear", "seed": seed}
        validation = {"eval_dataset": Dataset.from_list(tastes(600, seed=2))}
        trainer = dpo_trainer(
            tiny_neo, tastes(1440), tmp_path, weighting=weighting, trainer_options=validation, **options
        )
        trainer.train()
        return trainer.evaluate(Dataset.from_list(tastes(600, seed=1)))

    assert held_out("fixed", 0)["eval_cgao/gain/dissenter"] < -0.05
    worst = [held_out("cgao", seed)["eval_cgao/worst_gain"] for seed in range(3)]
    assert min(worst) > 0.01 and np.mean(worst) > 0.03


@pytest.mark.parametrize("weighting", ["cgao", "nash", "worst_group"])
def test_splitting_the_batch_changes_neither_weights_nor_update(tiny_neo, tmp_path, weighting):
    rows = labelled_pairs(45)
    whole = dpo_trainer(tiny_neo, rows, tmp_path, weighting=weighting)
    expected = update_of(whole)
    split = dpo_trainer(
        tiny_neo, rows, tmp_path, weighting=weighting, per_device_train_batch_size=2, gradient_accumulation_steps=4
    )
    assert relative_error(update_of(split), expected) < 1e-4
    np.testing.assert_allclose(weights_of(split), weights_of(whole), atol=1e-4)
    assert logged(split, "loss") == pytest.approx(logged(whole, "loss"), rel=1e-4)
    assert logged(whole, "loss")[0] == pytest.approx(math.log(2))
    assert np.abs(weights_of(whole) - 1 / 3).max() > 0.01


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_stakeholder_with_an_eighth_of_the_rows_gets_about_the_same_weight(tiny_neo, tmp_path, seed):
    rows = [row | {"stakeholder": "big" if i % 9 else "small"} for i, row in enumerate(random_pairs(900, seed))]
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, seed=seed, **ADAM | {"learning_rate": 1e-3})
    trainer.train()
    assert trainer.negotiator.mean_weights == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize("weighting", ["cgao", "worst_group"])
@pytest.mark.parametrize(("step", "order"), [(3, "abc"), (12, "abc"), (12, "cab")])
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tiny_neo, tmp_path, weighting, step, order):
    def build(names):
        held_out = {"eval_dataset": Dataset.from_list(labelled_pairs(8, seed=1))}
        options = {"num_train_epochs": 4, "save_strategy": "steps", "save_steps": 3, "disable_dropout": False} | ADAM
        peft = lora(lora_dropout=0.1)
        return dpo_trainer(
            tiny_neo,
            labelled_pairs(32),
            tmp_path,
            stakeholders=list(names),
            weighting=weighting,
            peft=peft,
            trainer_options=held_out,
            **options,
        )

    unbroken = build("abc")
    unbroken.train()
    resumed = build(order)
    resumed.train(str(tmp_path / f"checkpoint-{step}"))
    assert relative_error(trainable(resumed.model), trainable(unbroken.model)) == 0
    assert logged(resumed, "cgao/weight/b") == pytest.approx(logged(unbroken, "cgao/weight/b"), abs=1e-5)


def test_resuming_with_other_stakeholders_is_refused(tiny_neo, tmp_path):
    dpo_trainer(tiny_neo, labelled_pairs(8), tmp_path, save_strategy="epoch").train()
    with pytest.raises(ValueError, match=r"trained for \['a', 'b', 'c'\], not for \['default'\]"):
        dpo_trainer(tiny_neo, random_pairs(8), tmp_path, num_train_epochs=2).train(True)


def test_evaluation_is_per_stakeholder_and_leaves_the_negotiation_alone(tiny_neo, tmp_path):
    trainer = dpo_trainer(tiny_neo, labelled_pairs(16), tmp_path, stakeholders={"a": 2, "b": 1, "c": 1})
    trainer.train()
    rows, before = labelled_pairs(21, seed=1), trainer.record()["gains"]
    metrics = trainer.evaluate(Dataset.from_list(rows), metric_key_prefix="test")

    def log_prob(row, side):
        ids = trainer.processing_class(row["prompt"] + row[side] + "<eos>", return_tensors="pt").input_ids
        log_probs = trainer.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        return log_probs[len(row["prompt"]) - 1 :].sum().item()

    def preference(row):
        return log_prob(row, "chosen") - log_prob(row, "rejected")

    labelled = [row for row in rows if row["preferences"]["b"] is not None]
    with trainer.model.disable_adapter():
        reference = np.array([preference(row) for row in labelled])
    p = 1 / (1 + np.exp(-0.1 * (np.array([preference(row) for row in labelled]) - reference)))
    y = np.array([row["preferences"]["b"] for row in labelled])
    assert metrics["test_cgao/gain/b"] == pytest.approx(np.mean((2 * y - 1) * (2 * p - 1)), abs=1e-5)
    assert metrics["test_cgao/loss/b"] == pytest.approx(-np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)), abs=1e-5)
    assert metrics["test_cgao/accuracy/b"] == pytest.approx(np.mean(((p > 0.5) == (y > 0.5))[y != 0.5]))
    assert metrics["test_loss"] == pytest.approx(
        np.dot([0.5, 0.25, 0.25], [metrics[f"test_cgao/loss/{k}"] for k in "abc"])
    )
    assert trainer.record()["gains"] == before


def test_a_test_set_is_not_mistaken_for_the_cached_validation_set(tiny_neo, tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    held_out = {"eval_dataset": Dataset.from_list(random_pairs(3))}
    trainer = dpo_trainer(tiny_neo, random_pairs(8), tmp_path, trainer_options=held_out, **workers)
    sizes = [
        trainer.evaluate(rows)["eval_cgao/pairs/default"] for rows in (None, Dataset.from_list(random_pairs(5)), None)
    ]
    assert sizes == [3, 5, 3]


@pytest.mark.slow
def test_the_output_is_a_plain_adapter_and_a_record(tiny_neo, tmp_path):
    trainer = dpo_trainer(tiny_neo, labelled_pairs(24), tmp_path)
    trainer.train()
    trainer.save_model()
    code = (
        "import sys, peft, torch; model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]);"
        "assert 'trl_cgao' not in sys.modules; print(model(torch.tensor([[5, 6, 7]])).logits[0, -1].tolist())"
    )
    logits = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert relative_error(logits, trainer.model.eval()(torch.tensor([[5, 6, 7]])).logits[0, -1].detach()) < 1e-5
    record = json.loads((tmp_path / "cgao_run.json").read_text())
    assert (record["format_version"], record["step"]) == (1, 3)
    assert list(record["mean_weights"].values()) == pytest.approx(weights_of(trainer).mean(axis=0))
    assert {"cgao/shapley/a", "cgao/gain/a", "cgao/fairness_loss", "cgao/consensus_loss"} < set(record["history"][0])


def test_a_monitored_stakeholder_is_measured_but_not_trained_for(tiny_neo, tmp_path):
    rows = random_pairs(16)
    expected = update_of(dpo_trainer(tiny_neo, rows, tmp_path))
    labelled = [row | {"preferences": {"a": 1.0, "watcher": 0.0}} for row in rows]
    trainer = dpo_trainer(tiny_neo, labelled, tmp_path, stakeholders=[Stakeholder("a"), Stakeholder("watcher", 0)])
    assert relative_error(update_of(trainer), expected) < 1e-5
    assert logged(trainer, "cgao/gain/watcher")[-1] == -logged(trainer, "cgao/gain/a")[-1] != 0


def test_a_stream_trains_like_the_same_rows_in_memory(tiny_neo, tmp_path):
    rows = Dataset.from_list([row | {"stakeholder": "aaab"[i % 4]} for i, row in enumerate(random_pairs(24))])
    options = {"stakeholders": ["a", "b"], "max_steps": 3, "train_sampling_strategy": "sequential"}
    expected = update_of(dpo_trainer(tiny_neo, rows, tmp_path, **options))
    assert (
        relative_error(update_of(dpo_trainer(tiny_neo, rows.to_iterable_dataset(), tmp_path, **options)), expected)
        < 1e-5
    )


def test_mixed_precision_starts_at_ln_2_and_learns(tiny_neo, tmp_path):
    rows = [row | {"stakeholder": "ab"[i % 2]} for i, row in enumerate(random_pairs(80))]
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, bf16=True, model_init_kwargs={"dtype": "bfloat16"}, **ADAM)
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2))
    assert logged(trainer, "loss")[-1] < 0.65
    assert (trainer.negotiator.agreement > 0).all()


def test_truncation_cuts_the_oldest_prompt_first_and_counts_dropped_rows(tiny_neo, tmp_path):
    rows = [
        {"prompt": "0123456789", "chosen": "abcde", "rejected": "f"},
        {"prompt": "0123456789", "chosen": "a" * 20, "rejected": "b"},
        {"prompt": "p", "chosen": "a" * 20 + "x", "rejected": "a" * 20 + "y"},
        {"prompt": "p", "chosen": "same", "rejected": "same"},
    ]
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, max_length=12)
    decode = trainer.processing_class.decode
    kept = [[decode(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")] for row in trainer.train_dataset]
    assert kept == [["456789", "abcde<eos>", "f<eos>"], ["789", "a" * 9, "b<eos>"]]
    assert trainer.record()["dropped_rows"] == {"train": {"identical after truncation": 1, "identical replies": 1}}


def test_an_implicit_prompt_is_not_cut_inside_a_word(tiny_neo, tmp_path):
    row = dpo_trainer(
        tiny_neo, [{"chosen": "The sky is blue", "rejected": "The sky is black"}], tmp_path
    ).train_dataset[0]
    assert (row["prompt"], row["chosen"]) == ("The sky is", " blue")


PAIR = {"prompt": "p", "chosen": "c", "rejected": "r"}


@pytest.mark.parametrize(
    ("rows", "stakeholders", "message"),
    [
        ([PAIR | {"stakeholder": "helpfull"}], ["helpful"], "Unknown stakeholder 'helpfull'"),
        ([PAIR | {"stakeholder": "a"}], ["a", "b"], "'b' has no usable row"),
        ([PAIR | {"preferences": {"a": 1.0, "b": None}}], ["a", "b"], "'b' has no usable row"),
        ([PAIR], ["a", "b"], "no column `stakeholder` or `preferences`"),
        ([{"prompt": "p", "chosen": "c"}], None, "no column `rejected`"),
        ([PAIR | {"preferences": {"a": 2.0}}], None, "row 0: The preference of 'a' must be between 0 and 1"),
        ([PAIR | {"stakeholder": "a"}, PAIR | {"stakeholder": None}], None, "row 1: `stakeholder` is empty"),
        ([{"question": "Capital?", "chosen": "Paris", "rejected": "Rome"}], None, "no column `prompt`.*`question`"),
        ([PAIR], {"a": -1}, "`entitlement` of 'a'"),
        ([PAIR], {"a": math.nan}, "`entitlement` of 'a'"),
        ([PAIR], {"a": 0}, "above 0"),
        ([PAIR], ["a", "a"], "'a' more than once"),
    ],
)
def test_bad_input_stops_before_the_model_loads(tmp_path, rows, stakeholders, message):
    with pytest.raises(ValueError, match=message):
        dpo_trainer(str(tmp_path / "no model here"), rows, tmp_path, stakeholders=stakeholders)


@pytest.mark.parametrize("options", [{"loss_type": "sigmod"}, {"weighting": "CGA"}, {"fairness_weight": -1}])
def test_bad_options_stop_at_the_config(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CGAODPOConfig("unused", **options)


def test_what_cannot_work_is_refused(tiny_neo, tmp_path):
    with pytest.raises(TypeError, match="must be a `CGAODPOConfig`"):
        CGAODPOTrainer(tiny_neo, args=DPOConfig(tmp_path, use_cpu=True), train_dataset=Dataset.from_list([PAIR]))
    with pytest.raises(ValueError, match="trainable linear layers"):
        dpo_trainer(tiny_neo, labelled_pairs(8), tmp_path, peft=IA3Config(task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="512 positions.*`max_length`"):
        dpo_trainer(tiny_neo, random_pairs(2, prompt_length=(600, 700)), tmp_path, max_length=1024).train()


def test_inherited_options_keep_trls_defaults(tmp_path):
    ours, theirs = (
        CGAODPOConfig(tmp_path, bf16=False).to_dict(),
        DPOConfig(tmp_path, use_cpu=True, bf16=False).to_dict(),
    )
    assert {name for name in theirs if ours[name] != theirs[name]} <= {"use_cpu"}
