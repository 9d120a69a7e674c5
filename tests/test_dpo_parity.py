"""`CGAODPOTrainer` against stock TRL. These also pin the private methods of TRL that it relies on."""

import math
import re

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, PromptTuningConfig, get_peft_model
from tiny import dpo_trainer, logged, lora, random_pairs, relative_error, save_tiny_model, tiny_model, update_of
from transformers import AutoModelForCausalLM

from trl_cgao import Stakeholder
from trl_cgao.negotiation.running_mean import products_across_steps
from trl_cgao.trainers.dpo.config import LOSS_TYPES

ROWS = random_pairs(24)


def assert_same_as_trl(model, rows, folder, ours=None, **options):
    stock = dpo_trainer(model() if callable(model) else model, rows, folder, stock=True, **options)
    expected = update_of(stock)
    trainer = dpo_trainer(model() if callable(model) else model, rows, folder, **options | (ours or {}))
    assert relative_error(update_of(trainer), expected) < 1e-4
    assert logged(trainer, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)
    return trainer, stock


@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
def test_one_stakeholder_past_the_local_window(tiny_neo, tmp_path, peft, checkpointing):
    rows = random_pairs(8, prompt_length=(200, 330), reply_length=(20, 90))
    options = {"activation_checkpointing": bool(checkpointing), "activation_checkpointing_kwargs": checkpointing}
    trainer, _ = assert_same_as_trl(
        tiny_neo, rows, tmp_path, peft=peft, per_device_train_batch_size=4, learning_rate=0.02, **options
    )
    assert trainer.uses_fast_forward
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name, "label_smoothing": 0.1} for name in LOSS_TYPES),
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]},
        {"ld_alpha": 0.4},
        {"use_weighting": True, "learning_rate": 20},
        {"f_divergence_type": "js_divergence"},
        {"precompute_ref_log_probs": True},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4},
        {"pad_to_multiple_of": 16},
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "peft": False},
        {"truncation_mode": "keep_end", "max_length": 16},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*keep_end")
def test_trl_options(tiny_neo, tmp_path, options):
    rows = Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "rows")
    assert_same_as_trl(
        tiny_neo, Dataset.load_from_disk(tmp_path / "rows"), tmp_path, **{"learning_rate": 0.002} | options
    )


def test_our_list_of_loss_types_is_trls(tiny_neo, tmp_path):
    with pytest.raises(ValueError, match="Unknown loss type") as error:
        dpo_trainer(tiny_neo, ROWS, tmp_path, stock=True, loss_type="?").train()
    assert set(re.findall(r"'(\w+)'", str(error.value))) == set(LOSS_TYPES)


def test_trls_metrics_are_logged_with_the_same_values(tiny_neo, tmp_path):
    trainer, stock = assert_same_as_trl(tiny_neo, ROWS, tmp_path)
    ours, theirs = trainer.state.log_history[2], stock.state.log_history[2]
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3)
    held_out = Dataset.from_list(random_pairs(16, seed=1))
    assert trainer.evaluate(held_out)["eval_loss"] == pytest.approx(stock.evaluate(held_out)["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "packs", "ours"),
    [("llama", True, {}), ("gpt_neox", True, {}), ("gpt_neo", False, {"fast_forward": False}), ("mixtral", False, {})],
)
def test_other_models_and_the_plain_pass(tmp_path, model_type, packs, ours):
    folder = save_tiny_model(tmp_path / "model", model_type)
    trainer, _ = assert_same_as_trl(folder, ROWS, tmp_path, ours, peft=False, learning_rate=0.02)
    assert trainer.uses_fast_forward == packs


def test_prompt_tuning(tiny_neo, tmp_path):
    assert_same_as_trl(tiny_neo, ROWS, tmp_path, peft=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.mark.parametrize("explicit_prompt", [True, False])
def test_conversational_rows(tiny_neo, tmp_path, explicit_prompt):
    rows = []
    for row in ROWS:
        prompt = [{"role": "user", "content": row["prompt"]}]
        replies = {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        rows.append({"prompt": prompt} | replies if explicit_prompt else {k: prompt + v for k, v in replies.items()})
    assert_same_as_trl(tiny_neo, rows, tmp_path)


def test_an_sft_adapter_is_the_reference(tiny_neo, tmp_path):
    get_peft_model(tiny_model("gpt_neo"), lora(init_lora_weights=False)).save_pretrained(tmp_path / "sft")

    def load():
        return PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tiny_neo), tmp_path / "sft", is_trainable=True
        )

    trainer, _ = assert_same_as_trl(load, ROWS, tmp_path, peft=False, learning_rate=0.02)
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2))


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "apo_down", "nca_pair"])
def test_the_update_is_the_weighted_sum_of_each_stakeholders_own(tiny_neo, tmp_path, loss_type):
    """A label counts as the pair plus its flip, and a stakeholder by its weight whatever its number of rows."""
    rows, options = ROWS[:8], {"loss_type": loss_type, "learning_rate": 0.1}
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    own = [update_of(dpo_trainer(tiny_neo, r, tmp_path, stock=True, **options)) for r in (rows, flipped, flipped[:2])]
    labelled = [row | {"preferences": {"big": 0.8, "small": 0.0 if i < 2 else None}} for i, row in enumerate(rows)]
    stakeholders = [Stakeholder("big", 3.0), Stakeholder("small")]
    trainer = dpo_trainer(tiny_neo, labelled, tmp_path, stakeholders=stakeholders, **options)
    assert relative_error(update_of(trainer), 0.75 * (0.8 * own[0] + 0.2 * own[1]) + 0.25 * own[2]) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fast_forward": False},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"peft": lora(use_dora=True)},
    ],
    ids=["packed", "plain", "checkpointed", "reentrant", "dora"],
)
def test_the_agreement_is_that_of_trls_gradients_even_when_they_cancel(tiny_neo, tmp_path, options):
    rows, frozen = ROWS[:8], {"learning_rate": 0.0, "max_steps": 3}
    peft = {"peft": options.get("peft", True)}
    gradients = [
        update_of(dpo_trainer(tiny_neo, r, tmp_path, stock=True, learning_rate=1, **peft)) for r in (rows, rows[:3])
    ]
    exact = torch.stack([gradients[0], -gradients[0], gradients[1]])
    labelled = [row | {"preferences": {"a": 1.0, "b": 0.0, "c": 1.0 if i < 3 else None}} for i, row in enumerate(rows)]
    trainer = dpo_trainer(tiny_neo, labelled, tmp_path, **frozen | options)
    trainer.train()
    # DoRA's magnitude vectors are trained but not measured.
    assert relative_error(products_across_steps(trainer.negotiator.state), (exact @ exact.T).double()) < (
        0.15 if "peft" in options else 0.05
    )
