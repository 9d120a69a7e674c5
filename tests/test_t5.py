import json

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSeq2SeqLM
from tiny import (
    ADAM,
    build,
    dpo_trainer,
    labelled_pairs,
    lora,
    online_trainer,
    random_pairs,
    relative_error,
    share_of,
    tastes,
    update_of,
)
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from trl_cgao import CGAODPOTrainer, RewardModel, evaluate
from trl_cgao.cli import main
from trl_cgao.forward import Sampling, enable_packing, generate_replies, reply_log_probs, sample_replies

T5_SMALL = "google-t5/t5-small"
PROMPTS = ["translate English to German: Good morning.", "translate English to French: I like it.", "summarize: a b c"]


def seq2seq_lora():
    return lora(task_type="SEQ_2_SEQ_LM", target_modules="all-linear")


def own_log_prob(model, prompt, reply):
    return -model(input_ids=torch.tensor([prompt]), labels=torch.tensor([reply])).loss * len(reply)


@pytest.fixture(scope="module")
def t5_small():
    model = AutoModelForSeq2SeqLM.from_pretrained(T5_SMALL)
    enable_packing(model)
    return model, AutoTokenizer.from_pretrained(T5_SMALL)


def test_log_probs_are_transformers_own_loss(t5_small):
    model, tokenizer = t5_small
    prompts = tokenizer(PROMPTS * 2)["input_ids"]
    replies = tokenizer(["Guten Morgen.", "Je l'aime.", "a", "Guten Tag, Herr Doktor.", "Non.", "a b"])["input_ids"]
    expected = [own_log_prob(model, *pair).item() for pair in zip(prompts, replies, strict=True)]
    assert reply_log_probs(model, prompts, replies, packs=True).tolist() == pytest.approx(expected, abs=1e-3)


def test_one_seed_gives_the_replies_of_generate(t5_small):
    model, tokenizer = t5_small
    prompts, options = (
        tokenizer(PROMPTS * 2)["input_ids"],
        {"max_new_tokens": 12, "eos_token_id": [1], "repetition_penalty": 1.3},
    )
    torch.manual_seed(0)
    expected = generate_replies(model, prompts, GenerationConfig(**options, do_sample=True, top_k=0, pad_token_id=0))
    torch.manual_seed(0)
    assert sample_replies(model, prompts, Sampling(**options)) == expected
    assert len(set(map(len, expected))) > 1


def test_dpo_follows_the_gradient_of_transformers_own_loss_and_measures_it(tiny_t5, tmp_path):
    rows = [row | {"stakeholder": "ab"[i % 2]} for i, row in enumerate(random_pairs(8))]
    trainer = dpo_trainer(tiny_t5, rows, tmp_path, peft=seq2seq_lora(), max_steps=1)
    model, gradients = trainer.model.eval(), []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for name in "ab":
        own = [row for row in trainer.train_dataset if row["stakeholder"] == name]
        margin = sum(
            own_log_prob(model, r["prompt_ids"], r["chosen_ids"])
            - own_log_prob(model, r["prompt_ids"], r["rejected_ids"])
            for r in own
        )
        # At a margin of 0, the slope of −log σ(β·margin) is −β/2.
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(-0.05 * margin, weights)]))
    gradients = torch.stack(gradients)
    assert relative_error(update_of(trainer), -0.5 * gradients.sum(dim=0) / 8) < 1e-3
    sketches = torch.from_numpy(trainer.negotiator.state["gradients"]).float()
    assert relative_error(sketches @ sketches.T, gradients @ gradients.T) < 0.05


def test_dpo_learns_and_its_adapter_loads_and_is_evaluated(tiny_t5, tmp_path):
    rows = [row | {"preferences": {"a": row["preferences"]["a"]}} for row in tastes(400)]
    trainer = dpo_trainer(tiny_t5, rows[:320], tmp_path, peft=seq2seq_lora(), **ADAM)
    trainer.train()
    trainer.save_model()
    held_out = Dataset.from_list([row | {"prompt": row["prompt"] + "?"} for row in rows[320:]])
    gain = trainer.evaluate(held_out)["eval_cgao/gain/a"]
    assert gain > 0.05
    assert AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path).config.is_encoder_decoder
    (result,) = evaluate(tmp_path, held_out, dtype="float32", max_prompts=4, max_new_tokens=4)["models"]
    assert result["pairs"]["stakeholders"]["a"]["gain"]["value"] == pytest.approx(gain, abs=1e-5)


@pytest.mark.parametrize("peft", [True, False])
@pytest.mark.parametrize("method", ["GRPO", "PPO"])
@pytest.mark.slow
def test_online_training_learns(tiny_t5, tmp_path, method, peft):
    options = ADAM | {"max_steps": 48, "per_device_train_batch_size": 32, "learning_rate": 1e-2, "length": 4}
    rewards = [share_of("abcdefghijklmnopqrstuvwxyz")]
    trainer = online_trainer(method, tiny_t5, tmp_path, rewards, peft=peft and seq2seq_lora(), **options)
    trainer.train()
    assert trainer.evaluate(Dataset.from_dict({"prompt": list("abcdefgh") * 2}))["eval_cgao/gain/share"] > 0.4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_a_reward_model_takes_cut_replies_and_a_spelt_out_eos(tmp_path, dtype):
    replies = [("Yes.", "No </s> way."), ("very " * 40, "quite " * 40)]
    rows = [{"prompt": "Is it? ", "chosen": chosen, "rejected": rejected} for chosen, rejected in replies]
    trainer = build(
        "Reward",
        T5_SMALL,
        rows,
        tmp_path,
        peft=lora(task_type="SEQ_CLS", target_modules=["q", "v"]),
        max_length=24,
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
    )
    trainer.train()
    trainer.save_model()
    scores = RewardModel(tmp_path, dtype=dtype).score(
        ["Is it? "] * 3, ["Yes.", "No </s> way.", "Well"], [True, True, False]
    )
    assert len(scores.unique()) == 3


def test_the_command_finds_the_adapters_task(tiny_t5, tmp_path):
    Dataset.from_list(labelled_pairs(40)).to_json(data := tmp_path / "pairs.jsonl")
    main(
        [
            "dpo",
            f"--model_name_or_path={tiny_t5}",
            f"--data={data}",
            f"--output_dir={tmp_path}",
            "--use_peft",
            "--max_steps=2",
        ]
    )
    assert json.loads((tmp_path / "adapter_config.json").read_text())["task_type"] == "SEQ_2_SEQ_LM"


def test_what_would_be_wrong_is_refused(tiny_t5, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="SEQ_2_SEQ_LM"):
        dpo_trainer(tiny_t5, random_pairs(4), tmp_path, peft=lora(target_modules=["q"]))
    with pytest.raises(ValueError, match="supports no vLLM"):
        online_trainer("GRPO", tiny_t5, tmp_path, [share_of("a")], peft=False, generation_kwargs={"typical_p": 0.5})
    monkeypatch.setattr(CGAODPOTrainer, "is_sharded", True)
    with pytest.raises(ValueError, match="because the model is sharded"):
        dpo_trainer(tiny_t5, random_pairs(4), tmp_path, peft=False)
