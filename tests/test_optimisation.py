"""Early stopping, the proximal step, gradient noise, and the diagnosis of real runs."""

import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import ADAM, StopAt, build, labelled_pairs, logged, online_trainer, random_pairs, share_of, tastes, trainable

from trl_cgao import CGAODPOConfig, CGAORewardConfig
from trl_cgao.game import Objection
from trl_cgao.negotiation import Outcome
from trl_cgao.negotiation.welfare import nash_welfare
from trl_cgao.report import batches_needed, diagnose
from trl_cgao.trainers.callbacks import GradientNoise

lower = share_of("abcdefghijklmnopqrstuvwxyz")
EVALUATING = {"eval_strategy": "steps", "eval_steps": 4}
any_method = pytest.mark.parametrize("method", ["DPO", "Reward", "GRPO", "PPO"])


def one_taste(count, seed=0):
    return [row | {"preferences": {"a": row["preferences"]["a"]}} for row in tastes(count, seed)]


def liked_in_training_only(prompts, **batch):
    return [score if prompt.isalpha() else -score for prompt, score in zip(prompts, lower(**batch), strict=True)]


def overfitting(method, model, folder, **options):
    """A trainer whose validation data contradicts its training data."""
    if method in ("GRPO", "PPO"):
        held_out = {"eval_dataset": Dataset.from_dict({"prompt": [f"{i:02}" for i in range(32)]})}
        options = {"peft": False, "per_device_train_batch_size": 16, "per_device_eval_batch_size": 64} | options
        rewards, prompts = [liked_in_training_only], [a + b for a in "abcd" for b in "abcd"]
        return online_trainer(
            method, model, folder, rewards, prompts, held_out, length=4, **ADAM | EVALUATING | options
        )
    flipped = [row | {"preferences": {"a": 1 - row["preferences"]["a"]}} for row in one_taste(32, seed=1)]
    held_out = {"eval_dataset": Dataset.from_list(flipped)}
    return build(method, model, one_taste(64), folder, trainer_options=held_out, **ADAM | EVALUATING | options)


def test_nash_welfare():
    assert nash_welfare(np.array([1, 8, -5]), np.array([2, 1, 0])) == pytest.approx(2)
    assert nash_welfare(np.array([9, -0.1]), np.ones(2)) == -0.1


@any_method
def test_early_stopping_keeps_the_best_weights(tiny_neo, tmp_path, method):
    trainer = overfitting(method, tiny_neo, tmp_path, max_steps=60, early_stopping_patience=2)
    trainer.train()
    welfare, record = logged(trainer, "eval_cgao/welfare"), trainer.record()
    best = int(np.argmax(welfare))
    assert len(welfare) == best + 3
    assert (record["best_step"], record["step"]) == (4 * (best + 1), 4 * len(welfare))
    at_best = overfitting(method, tiny_neo, tmp_path / "short", max_steps=60)
    at_best.add_callback(StopAt(record["best_step"]))
    at_best.train()
    torch.testing.assert_close(trainable(trainer.model)[:1000], trainable(at_best.model)[:1000])


def test_a_small_improvement_does_not_count_also_after_a_resume(tiny_neo, tmp_path):
    def trainer(**options):
        held_out = {"eval_dataset": Dataset.from_list(one_taste(32, seed=1))}
        options |= ADAM | EVALUATING | {"max_steps": 24, "early_stopping_patience": 3}
        return build("DPO", tiny_neo, one_taste(200), tmp_path, trainer_options=held_out, **options)

    assert trainer().train().global_step == 24
    assert trainer(early_stopping_threshold=1).train().global_step == 16
    assert trainer(early_stopping_threshold=1).train(str(tmp_path / "checkpoint-12")).global_step == 16


def test_early_stopping_can_wait_for_the_core(tiny_neo, tmp_path, monkeypatch):
    options = {"max_steps": 40, "early_stopping_patience": 1, "early_stopping_requires_core": True}
    trainer = overfitting("DPO", tiny_neo, tmp_path, **options)
    objection = property(lambda _: Objection((0,), 1.0) if trainer.state.global_step < 20 else None)
    monkeypatch.setattr(Outcome, "objection", objection)
    assert trainer.train().global_step == 20


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (CGAODPOConfig, {"early_stopping_patience": 2}, "needs evaluations"),
        (CGAODPOConfig, {"early_stopping_threshold": 0.1}, "need `early_stopping_patience`"),
        (CGAODPOConfig, {"l1_penalty": -1}, "`l1_penalty` must be"),
        (
            CGAORewardConfig,
            EVALUATING | {"early_stopping_patience": 1, "early_stopping_requires_core": True},
            "has none",
        ),
    ],
)
def test_bad_options(config, options, message):
    with pytest.raises(ValueError, match=message):
        config("out", **options)


@any_method
def test_the_proximal_step_is_soft_thresholding_and_shrinkage_of_lora_alone(tiny_neo, tmp_path, method):
    def after_one_step(**options):
        options |= {"max_steps": 1, "learning_rate": 0.5}
        if method in ("DPO", "Reward"):
            trainer = build(method, tiny_neo, labelled_pairs(16), tmp_path, **options)
        else:
            trainer = online_trainer(method, tiny_neo, tmp_path, [lower], **options)
        trainer.train()
        return {name: value for name, value in trainer.model.named_parameters() if value.requires_grad}

    plain, penalised = after_one_step(), after_one_step(l1_penalty=0.1, l2_penalty=2)
    for name, value in plain.items():
        expected = torch.nn.functional.softshrink(value, 0.05) / 2 if "lora_" in name else value
        torch.testing.assert_close(penalised[name], expected)
        assert torch.equal(penalised[name] == 0, expected == 0)
    assert 0.1 < (next(iter(penalised.values())) == 0).float().mean() < 0.9


def test_the_proximal_step_needs_lora(tiny_neo, tmp_path):
    with pytest.raises(ValueError, match="shrink a LoRA adapter"):
        build("DPO", tiny_neo, random_pairs(8), tmp_path, peft=False, l2_penalty=1)


def test_gradient_noise_is_measured_and_the_batch_count_holds():
    torch.manual_seed(0)
    model, meter = torch.nn.Linear(512, 512, bias=False), GradientNoise()
    for _ in range(60):
        model.weight.grad = 1 + 3 * torch.randn(512, 512)
        meter.on_pre_optimizer_step(None, None, None, model)
    assert meter.noise_to_signal == pytest.approx(9, rel=0.05)
    # All noise in one direction is the worst case, in which the count is just enough.
    k = batches_needed(9, tolerance=0.2, confidence=0.9)
    errors = np.abs(np.random.default_rng(0).normal(0, 3, (5000, k)).mean(axis=1))
    assert (errors <= 0.2).mean() == pytest.approx(0.9, abs=0.015)
    assert batches_needed(9, 0.1, 0.9) == pytest.approx(4 * k, abs=4)


def test_gradient_noise_falls_with_the_batch_size(tiny_neo, tmp_path):
    noise = []
    for size in (2, 16):
        options = {"per_device_train_batch_size": size, "max_steps": 60, "learning_rate": 1e-9}
        trainer = build("DPO", tiny_neo, one_taste(960), tmp_path, **options)
        trainer.train()
        noise.append(trainer.record()["gradient_noise"])
    assert noise[0] / noise[1] == pytest.approx(8, rel=0.5)


def diagnosis_of(trainer):
    trainer.train()
    diagnosis = diagnose(trainer.record())
    assert bool(diagnosis.remedy) == (diagnosis.kind != "healthy")
    return diagnosis.kind


def coin_tosses(count, seed):
    rng = random.Random(seed)
    return [row | {"preferences": {"a": float(rng.random() < 0.5)}} for row in random_pairs(count, seed)]


@pytest.mark.parametrize("method", ["DPO", "Reward"])
@pytest.mark.parametrize(
    ("kind", "rows", "options"),
    [
        ("healthy", one_taste(320), {"learning_rate": 1e-3}),
        ("stalled", one_taste(320), {"learning_rate": 1e-7}),
        (
            "diverged",
            labelled_pairs(320),
            {"learning_rate": 1, "peft": False, "lr_scheduler_type": "constant", "warmup_steps": 10},
        ),
        ("saturated", one_taste(960), {"learning_rate": 5e-3, "peft": False}),
        ("overfitted", coin_tosses(32, 0), {"learning_rate": 1e-2, "num_train_epochs": 12}),
        ("unknown", one_taste(24), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_runs_on_pairs_are_diagnosed(tiny_neo, tmp_path, method, kind, rows, options):
    held_out = {"overfitted": coin_tosses(64, 1)}.get(kind, one_taste(32, 1))
    extra = {"eval_dataset": Dataset.from_list(held_out)}
    options = ADAM | {"eval_strategy": "steps", "eval_steps": 10, "lr_scheduler_type": "linear"} | options
    assert diagnosis_of(build(method, tiny_neo, rows, tmp_path, trainer_options=extra, **options)) == kind


@pytest.mark.parametrize(
    ("kind", "rate", "steps"), [("healthy", 3e-3, 30), ("stalled", 1e-7, 30), ("saturated", 2e-2, 90)]
)
@pytest.mark.slow
def test_online_runs_are_diagnosed(tiny_neo, tmp_path, kind, rate, steps):
    options = ADAM | {"learning_rate": rate, "max_steps": steps, "per_device_train_batch_size": 16, "length": 4}
    assert diagnosis_of(online_trainer("GRPO", tiny_neo, tmp_path, [lower], peft=False, **options)) == kind


def test_an_online_run_that_overfits_is_diagnosed(tiny_neo, tmp_path):
    assert diagnosis_of(overfitting("GRPO", tiny_neo, tmp_path, max_steps=32, eval_steps=8)) == "overfitted"
