"""The baselines of the gains in PPO and GRPO: what they cost, and that they are the reference policy's."""

import copy
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import ADAM, logged, online_trainer, relative_error, share_of, trainable, update_of

from trl_cgao import Stakeholder
from trl_cgao.negotiation.negotiator import RewardNegotiator
from trl_cgao.negotiation.options import NegotiationOptions
from trl_cgao.rewards.meter import RewardMeter

both = pytest.mark.parametrize("method", ["GRPO", "PPO"])
lower, upper = share_of("abcdefghijklmnopqrstuvwxyz"), share_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
PROMPTS = [f"say {i:03}" for i in range(200)]
HELD_OUT = Dataset.from_dict({"prompt": [f"{i}:" for i in range(16)]})


def odd(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


def counting(replies):
    def counted(completion_ids, **_):
        replies.extend(completion_ids)
        return lower(completion_ids)

    return counted


@pytest.mark.parametrize(
    ("method", "options", "rollouts"),
    [
        ("GRPO", {"max_steps": 3}, 3),
        ("GRPO", {"max_steps": 20}, 20),
        ("GRPO", {"max_steps": 20, "num_iterations": 2}, 10),
        ("PPO", {"max_steps": 20, "num_ppo_epochs": 1, "num_generations": 1}, 20),
    ],
    ids=str,
)
def test_training_scores_at_most_a_tenth_more_replies_than_trl(tiny_neo, tmp_path, method, options, rollouts):
    replies = []
    trainer = online_trainer(method, tiny_neo, tmp_path, [counting(replies), upper], PROMPTS, length=2, **options)
    trainer.train()
    assert len(replies) == 8 * (rollouts + rollouts // 10)


def test_the_baseline_leaves_trls_replies_and_logs_as_they_are(tiny_neo, tmp_path):
    options = {"rewards": [lower, odd], "prompts": PROMPTS, "max_steps": 10, "length": 3}
    expected = update_of(stock := online_trainer("GRPO", tiny_neo, tmp_path, stock=True, **options))
    ours = online_trainer("GRPO", tiny_neo, tmp_path, weighting="pooled", **options)
    assert relative_error(update_of(ours), expected) < 1e-3
    assert ours.meter.reference.counts.tolist() == [16, 16]
    for key in ("reward", "num_tokens"):
        assert logged(ours, key) == pytest.approx(logged(stock, key))


@both
@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
def test_evaluation_samples_the_starting_model_once(tiny_neo, tmp_path, method, peft):
    replies = []
    untrained = online_trainer(method, tiny_neo, tmp_path, counting([]), peft=peft).evaluate(HELD_OUT)
    trainer = online_trainer(method, tiny_neo, tmp_path, counting(replies), peft=peft, learning_rate=0.5)
    trainer.train()
    trained, before = trainable(trainer.model), len(replies)
    first, second = trainer.evaluate(HELD_OUT), trainer.evaluate(HELD_OUT)
    assert len(replies) - before == 3 * 4 * len(HELD_OUT)
    assert torch.equal(trainable(trainer.model), trained)
    key = "eval_cgao/reference_reward/counted"
    assert first[key] == second[key] == untrained[key]
    assert first["eval_cgao/reward/counted"] == pytest.approx(first["eval_rewards/counted/mean"])


def test_full_fine_tuning_without_a_kl_term_keeps_no_second_model(tiny_neo, tmp_path):
    assert online_trainer("GRPO", tiny_neo, tmp_path, lower, peft=False).ref_model is None


def test_a_moving_kl_reference_gives_trls_update_and_leaves_the_baseline_fixed(tiny_neo, tmp_path):
    options = {"rewards": lower, "prompts": PROMPTS, "peft": False, "beta": 0.5, "max_steps": 4}
    options |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    expected = update_of(online_trainer("GRPO", tiny_neo, tmp_path, stock=True, **options))
    untrained = online_trainer("GRPO", tiny_neo, tmp_path, **options).evaluate(HELD_OUT)
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, weighting="fixed", **options)
    assert relative_error(update_of(trainer), expected) < 1e-3
    key = "eval_cgao/reference_reward/share"
    assert trainer.evaluate(HELD_OUT)[key] == untrained[key]


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_vllm_gets_the_starting_weights_for_the_reference_and_then_the_policys(tiny_neo, tmp_path, monkeypatch, mode):
    """With a stand-in for vLLM, which notes the weights that it would generate with."""
    engine, synced, used = MagicMock(return_sampling_mask=False), [], []

    def generate(prompts, **_):
        used.append(synced[-1])
        return None, [[70 + i, 40 + 9 * i, 0] for i in range(len(prompts))], [[[-5.5]] * 3] * len(prompts), None, None

    engine.generate, engine.sync_weights = generate, lambda: synced.append(trainable(trainer.model))
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: engine)
    options = {"use_vllm": True, "vllm_mode": mode, "vllm_importance_sampling_mode": "token_truncate"}
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [lower, upper], **options)
    start = trainable(trainer.model)
    trainer.train()
    for _ in range(2):
        trainer.evaluate(HELD_OUT.select(range(2)))
    assert [torch.equal(weights, start) for weights in used] == [True, False, False, True, False]


SCHEDULES = {
    "fading": lambda step: 1 - step / 24,
    "growing": lambda step: step,
    "late": lambda step: 1.0 * (step >= 8),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduled_reward_gives_an_unchanged_policy_no_gain(tiny_neo, tmp_path, schedule):
    calls = []

    def scheduled(completion_ids, **more):
        return [SCHEDULES[schedule](more["trainer_state"].global_step) * (10 + x) for x in odd(completion_ids)]

    options = {"max_steps": 20, "learning_rate": 0.0, "per_device_train_batch_size": 32, "length": 3}
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [scheduled, counting(calls)], PROMPTS, **options)
    trainer.train()
    # Under the schedule itself, it would be ten or more.
    assert abs(logged(trainer, "cgao/gain/scheduled")[-1]) < 0.7
    assert len(calls) == 32 * 22
    assert "before" not in trainer.record()["rewards"]["scheduled"]
    assert abs(trainer.evaluate(HELD_OUT)["eval_cgao/gain/scheduled"]) < 0.7


def test_a_reward_that_only_looks_at_the_step_keeps_a_constant_baseline(tiny_neo, tmp_path):
    def learned(completion_ids, trainer_state, **_):
        assert trainer_state.global_step >= 0
        return [float(trainer.state.global_step >= 3 and index % 4 > 0) for index in range(len(completion_ids))]

    (trainer := online_trainer("GRPO", tiny_neo, tmp_path, [learned, lower], max_steps=8)).train()
    assert logged(trainer, "cgao/reference_reward/learned")[-1] == 0
    assert trainer.record()["gains"]["learned"] > 0.5


def test_a_scheduled_reward_resumes_exactly(tiny_neo, tmp_path):
    def late(completion_ids, trainer_state, **_):
        return [max(0, trainer_state.global_step - 1) * x for x in odd(completion_ids)]

    def trainer():
        saving = {"save_strategy": "steps", "save_steps": 4, "max_steps": 6}
        return online_trainer("GRPO", tiny_neo, tmp_path, [late, lower], **saving | ADAM)

    (unbroken := trainer()).train()
    (resumed := trainer()).train(str(tmp_path / "checkpoint-4"))
    assert resumed.record()["gains"] == unbroken.record()["gains"]


def test_gains_are_against_the_same_prompt_where_it_is_known_and_else_against_all():
    meter = RewardMeter(3)
    meter.reference.add([1, 1, 2, 2], np.array([[0, 5, 0], [2, 5, np.nan], [4, 5, np.nan], [6, 5, np.nan]]))
    keys, rewards = [1, 1, 3, 3], np.array([[2, 5, 1], [4, 5, np.nan], [5, 5, np.nan], [5, 9, np.nan]])
    meter.reference.find_missing_scales(keys, rewards)
    assert meter.reference.scales[:2] == pytest.approx([2**0.5, 2])
    counts, gains, _, directions, *_ = meter.measure(keys, rewards, 2, np.zeros(3))
    assert counts.tolist() == [4, 4, 1]
    assert (gains / counts)[:2] == pytest.approx([2 / 2**0.5, 0.5])
    np.testing.assert_allclose(directions, [[-(0.5**0.5), 0.5**0.5, 0, 0], [0, 0, -1, 1], [0, 0, 0, 0]], atol=1e-12)


def negotiated(draw, seed, steps=60):
    """A run's weights (steps, n) and its negotiator. `draw(rng, progress)` gives the rewards of 64 replies."""
    rng = np.random.default_rng(seed)
    n = draw(copy.deepcopy(rng), 0).shape[1]
    meter, weights = RewardMeter(n), []
    negotiator = RewardNegotiator([Stakeholder(str(i)) for i in range(n)], NegotiationOptions())
    for step in range(-steps // 10, steps):
        keys, rewards = (8 * step + np.arange(64) // 8).tolist(), draw(rng, max(0, step) / steps)
        if step < 0:
            meter.reference.add(keys, rewards)
        else:
            meter.complete_baselines(keys, rewards)
            weights.append(negotiator.update(meter.measure(keys, rewards, 8, negotiator.gains)))
    return np.array(weights), negotiator


def test_weights_stay_put_and_nobody_looks_random_while_nothing_is_learned():
    def draw(rng, _):
        noise = rng.normal(size=(64, 3)) + rng.normal(size=(8, 3)).repeat(8, axis=0)
        return noise @ [[1, 0.3, 0], [0, 1, 0], [0, 0, 1]]

    runs = [negotiated(draw, seed, steps=30) for seed in range(20)]
    # In about one run of twenty, the baseline's error passes for a gain.
    assert sum(0.25 < weights[5:].min() < weights[5:].max() < 0.5 for weights, _ in runs) >= 17
    assert not any(negotiator.null_players.any() for _, negotiator in runs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [0.995, 0.001], ids=["saturated", "rare"])
def test_a_saturated_or_rare_reward_neither_takes_over_nor_is_dropped(rate, seed):
    def draw(rng, progress):
        return np.column_stack([rng.normal(2 * progress, size=(64, 2)), rng.random(64) < rate])

    weights, negotiator = negotiated(draw, seed)
    assert 0.2 < weights[:, 2].mean() < 0.5
    assert not negotiator.null_players.any()


def test_a_rare_reward_that_is_being_learned_counts_no_more_than_its_weight():
    rng, meter = np.random.default_rng(0), RewardMeter(1)
    meter.reference.add((np.arange(2000) // 8).tolist(), 1.0 * (rng.random((2000, 1)) < 0.005))
    keys, rewards = (np.arange(256) // 8).tolist(), 1.0 * (rng.random((256, 1)) < 0.5)
    assert meter.reference.scales < 0.1
    assert meter.advantage_units(keys, rewards, 8, np.zeros(1)) == pytest.approx([0.5], abs=0.03)
