import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification
from tiny import (
    ADAM,
    build,
    labelled_pairs,
    logged,
    lora,
    online_trainer,
    random_pairs,
    relative_error,
    save_tiny_model,
    tiny_tokenizer,
    trainable,
    update_of,
)
from transformers import AutoModelForSequenceClassification

from trl_cgao import RewardModel, Stakeholder
from trl_cgao.trainers.pairs.metrics import HeldOutPairs, calibration_error

PROMPTS, REPLIES = ["abc", "abc", "a much longer prompt"], ["dx", "some other y", "x"]


def opposed(count, seed=0):
    """`x` likes the reply that ends in x, `y` the other, and `torn` cannot decide."""
    return [row | {"preferences": {"x": 1.0, "y": 0.0, "torn": 0.5}} for row in random_pairs(count, seed)]


@pytest.fixture(scope="module")
def trained(tiny_neo, tmp_path_factory):
    trainer = build("Reward", tiny_neo, opposed(640), tmp_path_factory.mktemp("reward"), **ADAM)
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("extra", "options"),
    [({}, {}), ({"margin": 0.5}, {"center_rewards_coefficient": 0.1, "activation_checkpointing": True})],
)
@pytest.mark.parametrize("fast_forward", [True, False])
def test_one_stakeholder_equals_stock_trl(tiny_neo, tmp_path, peft, extra, options, fast_forward):
    rows = [row | extra for row in random_pairs(16, prompt_length=(230, 300))]

    def trainer(**more):
        torch.manual_seed(0)
        model, tokenizer = AutoModelForSequenceClassification.from_pretrained(tiny_neo, num_labels=1), tiny_tokenizer()
        tokenizer.pad_token = "~"
        given = {"processing_class": tokenizer}
        return build(
            "Reward", model, rows, tmp_path, peft=peft, trainer_options=given, learning_rate=0.01, **options, **more
        )

    expected = update_of(stock := trainer(stock=True))
    assert relative_error(update_of(ours := trainer(fast_forward=fast_forward)), expected) < 1e-4
    assert ours.state.log_history[1] == pytest.approx(stock.state.log_history[1], rel=1e-3)


def test_opposed_stakeholders_both_learn_and_ties_stay_ties(trained):
    assert logged(trained, "loss")[0] == pytest.approx(math.log(2))
    metrics = trained.evaluate(Dataset.from_list(opposed(100, seed=1)))
    assert min(metrics["eval_cgao/accuracy/x"], metrics["eval_cgao/accuracy/y"]) > 0.9
    assert metrics["eval_cgao/loss/torn"] == pytest.approx(math.log(2), abs=1e-3)
    assert "eval_cgao/accuracy/torn" not in metrics


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    labels, margins = torch.tensor([1.0, 1, 0, 0, 0.5]), torch.tensor([0.82, 0.82, 0.82, 0.18, 0.99]).logit()
    error = calibration_error(HeldOutPairs(labels, margins, losses=None, prompts=None))
    assert error == pytest.approx(0.8 * (0.82 - 0.75) + 0.2 * (0.99 - 0.5))


def test_scores_are_the_same_reloaded_batched_or_alone(trained):
    in_memory = RewardModel(trained.model, trained.processing_class).score(PROMPTS, REPLIES)
    reloaded = RewardModel(trained.args.output_dir)
    assert reloaded.labels == ["torn", "x", "y"]
    alone = torch.cat([reloaded.score([prompt], [reply]) for prompt, reply in zip(PROMPTS, REPLIES, strict=True)])
    torch.testing.assert_close(reloaded.score(PROMPTS, REPLIES), in_memory, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(alone, in_memory, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["base config pads with EOS", "t5"])
def test_models_on_the_plain_pass_reload_with_the_same_scores(tiny_t5, tmp_path, kind):
    model = tiny_t5 if kind == "t5" else save_tiny_model(tmp_path / "base", "phi", pad_token_id=0)
    (trainer := build("Reward", model, opposed(32), tmp_path, **ADAM)).train()
    trainer.save_model()
    ids = tiny_tokenizer()("abcdx<eos>", return_tensors="pt").input_ids
    # In training mode, so that any dropout left on would show.
    logits, heads = trainer.model.train()(input_ids=ids).logits.detach(), trainer.model.config.cgao_heads
    expected = (logits - torch.tensor(heads["means"])) / torch.tensor(heads["scales"])
    torch.testing.assert_close(RewardModel(tmp_path).score(PROMPTS, REPLIES)[:1], expected, atol=1e-3, rtol=1e-3)


def test_training_continues_from_a_saved_model(trained, tmp_path):
    trainer = build("Reward", trained.args.output_dir, opposed(16, seed=1), tmp_path, peft=False, learning_rate=0.01)
    assert update_of(trainer).norm() > 0
    assert logged(trainer, "loss")[0] < 0.5


def test_plain_peft_gives_the_same_scores_with_the_saved_scales(trained):
    folder = trained.args.output_dir
    model = AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    heads = json.loads(Path(folder, "cgao_reward.json").read_text())
    logits = model(**tiny_tokenizer()("abcdx<eos>", return_tensors="pt")).logits[0].detach().numpy()
    expected = (logits - heads["means"]) / heads["scales"]
    np.testing.assert_allclose(RewardModel(folder).score(["abc"], ["dx"])[0], expected, atol=1e-4)


def test_saved_scales_standardise_the_scores(trained):
    rows = opposed(100, seed=1)
    replies = [row[side] for row in rows for side in ("chosen", "rejected")]
    scores = RewardModel(trained.args.output_dir).score([row["prompt"] for row in rows for _ in range(2)], replies)[
        :, 1
    ]
    assert abs(scores.mean()) < 0.5
    assert 0.7 < scores.std() < 2


@pytest.mark.parametrize("fast_forward", [True, False])
def test_the_model_sees_whether_a_reply_ended_although_pad_is_eos(tiny_neo, tmp_path, fast_forward):
    texts = [tiny_tokenizer().encode(row["chosen"]) for row in random_pairs(160)]
    rows = [{"chosen_ids": [*ids, 0], "rejected_ids": ids} for ids in texts]
    trainer = build("Reward", tiny_neo, rows, tmp_path, fast_forward=fast_forward, **ADAM)
    trainer.train()
    trainer.save_model()
    ended, cut_off = RewardModel(tmp_path).score(["ab", "ab"], ["cx", "cx"], ended=[True, False])[:, 0]
    assert ended > cut_off + 0.5
    assert np.subtract(*rewards_of_an_ended_and_a_cut_reply(str(tmp_path), "default", tiny_neo, tmp_path)) > 0.5


def test_a_model_that_saw_only_finished_replies_reads_a_cut_one_as_finished(trained, tiny_neo, tmp_path):
    ended, cut_off = rewards_of_an_ended_and_a_cut_reply(trained.args.output_dir, "x", tiny_neo, tmp_path)
    assert ended == pytest.approx(cut_off, abs=1e-5)


def rewards_of_an_ended_and_a_cut_reply(reward_model, name, policy, folder):
    (reward,) = online_trainer(
        "GRPO", policy, folder, stakeholders=[Stakeholder(name, reward=reward_model)]
    ).reward_funcs
    return reward(prompts=["ab", "ab"], completions=["cx", "cx"], completion_ids=[[5, 6, 0], [5, 6]])


def test_splitting_the_batch_changes_nothing(tiny_neo, tmp_path):
    expected = update_of(build("Reward", tiny_neo, labelled_pairs(21), tmp_path))
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    assert relative_error(update_of(build("Reward", tiny_neo, labelled_pairs(21), tmp_path, **split)), expected) < 1e-4


@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
def test_a_resumed_run_equals_an_unbroken_one(tiny_neo, tmp_path, peft):
    def run(checkpoint):
        trainer = build(
            "Reward", tiny_neo, labelled_pairs(32), tmp_path, peft=peft, save_strategy="steps", save_steps=2, **ADAM
        )
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = run(None), run(str(tmp_path / "checkpoint-2"))
    assert torch.equal(trainable(resumed.model), trainable(unbroken.model))
    assert RewardModel(tmp_path / "checkpoint-4").heads.scales == unbroken.model.config.cgao_heads["scales"]


def test_long_rows_are_cut_not_dropped(tiny_neo, tmp_path):
    trainer = build(
        "Reward", tiny_neo, [{"prompt": "0123456789", "chosen": "abc", "rejected": "d"}], tmp_path, max_length=8
    )
    assert trainer.processing_class.decode(trainer.train_dataset[0]["chosen_ids"]) == "6789abc<eos>"


def test_a_head_that_would_not_be_trained_is_refused(tiny_neo, tmp_path):
    with pytest.raises(ValueError, match="SEQ_CLS"):
        build(
            "Reward",
            tiny_neo,
            opposed(8),
            tmp_path,
            peft=lora(task_type="FEATURE_EXTRACTION", target_modules=["q_proj"]),
        )
    with pytest.raises(ValueError, match="'torn' must be above 0"):
        build("Reward", tiny_neo, opposed(8), tmp_path, stakeholders={"x": 1, "y": 1, "torn": 0})
