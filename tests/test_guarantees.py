"""Floors, the median of several rewards, and stakeholders whose labels are random."""

import random
import zlib

import numpy as np
import pytest
from datasets import Dataset
from tiny import ADAM, build, dpo_trainer, logged, online_trainer, relative_error, share_of, tastes, update_of

from trl_cgao import Stakeholder
from trl_cgao.negotiation.random_labels import looks_random, sum_statistics
from trl_cgao.rewards.median import Median

lower, upper = share_of("abcdefghijklmnopqrstuvwxyz"), share_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
ONLINE = ADAM | {"per_device_train_batch_size": 32, "length": 4, "temperature": 1.0, "lr_scheduler_type": "linear"}
PAIRS = ADAM | {"per_device_train_batch_size": 16, "beta": 0.5, "lr_scheduler_type": "linear"}
HELD_OUT_PROMPTS = Dataset.from_dict({"prompt": [f"{i}:" for i in range(64)]})


def gains_of(trainer, held_out):
    trainer.train()
    metrics = trainer.evaluate(held_out)
    return {name: metrics[f"eval_cgao/gain/{name}"] for name in trainer.stakeholder_names}


def with_a_coin(rows, seed=0):
    rng = random.Random(seed)
    return [row | {"preferences": {"a": row["preferences"]["a"], "coin": float(rng.random() < 0.5)}} for row in rows]


def coin(completion_ids, prompts, **_):
    return [zlib.crc32(repr(reply).encode()) / 2**32 for reply in zip(prompts, completion_ids, strict=True)]


@pytest.mark.slow
def test_random_labels_do_not_stall_dpo_and_are_pointed_out(tiny_neo, tmp_path):
    rows, held_out = with_a_coin(tastes(640)), Dataset.from_list(with_a_coin(tastes(200, seed=1)))
    uniform = gains_of(dpo_trainer(tiny_neo, rows, tmp_path, weighting="fixed", **PAIRS), held_out)
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, **PAIRS)
    assert gains_of(trainer, held_out)["a"] > 0.8 * uniform["a"] > 0.1
    assert trainer.record()["null_players"] == ["coin"]
    assert trainer.negotiator.outcome.allocation[1] == 0
    trainer.save_record()
    assert "those of coin, which may be random" in (tmp_path / "cgao_report.html").read_text()


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
@pytest.mark.slow
def test_a_random_reward_does_not_stall_the_others(tiny_neo, tmp_path, method):
    options = ONLINE | {"max_steps": 40} | ({"num_ppo_epochs": 1, "num_generations": 1} if method == "PPO" else {})
    prompts, gains = [f"{i}:" for i in range(32)], {}
    for weighting in ("fixed", "cgao"):
        trainer = online_trainer(
            method, tiny_neo, tmp_path, [lower, coin], prompts, weighting=weighting, peft=False, **options
        )
        gains[weighting] = gains_of(trainer, HELD_OUT_PROMPTS)["share"]
    assert gains["cgao"] > 0.8 * gains["fixed"] > 0.5
    assert trainer.record()["null_players"] == ["coin"]


def test_opponents_who_hold_each_other_at_zero_do_not_look_random(tiny_neo, tmp_path):
    def labels(row):
        own = row["preferences"]
        return {"for": own["a"], "against": 1 - own["a"], "easy": float(row["chosen"][1] == "y")}

    trainer = dpo_trainer(tiny_neo, [row | {"preferences": labels(row)} for row in tastes(320)], tmp_path, **PAIRS)
    trainer.train()
    assert trainer.record()["null_players"] == []


def test_random_statistics_seldom_pass_and_a_small_sample_is_not_judged():
    statistics = sum_statistics(
        np.random.default_rng(0).normal(size=(200, 2001, 2)) + 1.0 * (np.arange(2001) == 0)[:, None]
    )
    null = looks_random(statistics, np.full(2001, 200), clear_z_score=3)
    assert not null[0]
    assert null[1:].mean() > 0.99
    assert not looks_random(statistics[:2], np.array([200, 2]), clear_z_score=3).any()


def two_sides(rows):
    return [row | {"preferences": {name: row["preferences"][name] for name in ("a", "dissenter")}} for row in rows]


@pytest.mark.slow
def test_a_floor_in_dpo_is_met_at_the_others_cost(tiny_neo, tmp_path):
    rows, held_out = two_sides(tastes(1280)), Dataset.from_list(two_sides(tastes(300, seed=1)))
    free = gains_of(dpo_trainer(tiny_neo, rows, tmp_path, **PAIRS), held_out)
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, stakeholders=["a", Stakeholder("dissenter", min_gain=0.3)], **PAIRS)
    floored = gains_of(trainer, held_out)
    assert free["dissenter"] < 0.3 <= floored["dissenter"]
    assert floored["a"] < free["a"]
    assert logged(trainer, "cgao/multiplier/dissenter")[0] > 0


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
@pytest.mark.slow
def test_a_floor_protects_a_stakeholder_without_an_entitlement(tiny_neo, tmp_path, method):
    options = ONLINE | {"max_steps": 50, "learning_rate": 1e-2} | ({"num_ppo_epochs": 1} if method == "PPO" else {})

    def gains(floor, seed):
        stakeholders = [Stakeholder("lower", reward=lower), Stakeholder("upper", 0, upper, min_gain=floor)]
        trainer = online_trainer(method, tiny_neo, tmp_path, stakeholders=stakeholders, seed=seed, **options)
        return gains_of(trainer, HELD_OUT_PROMPTS)

    protected = [gains(0.5, seed) for seed in (42, 0, 1)]
    assert gains(None, 42)["upper"] < 0.1
    assert all(own["upper"] >= 0.5 for own in protected)
    assert np.mean([own["lower"] for own in protected]) > 0.3


def test_floors_that_cannot_all_be_met_are_said_so(tiny_neo, tmp_path, caplog):
    stakeholders = [Stakeholder(name, reward=lower, cost=name == "less", min_gain=1) for name in ("more", "less")]
    online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, max_steps=10, **ONLINE).train()
    assert "The minimum gains cannot all be met in this run: " in caplog.text


@pytest.mark.parametrize(
    ("method", "floor", "message"), [("DPO", 1, "below 1"), ("Reward", 0.1, "for training a policy")]
)
def test_floors_that_make_no_sense_are_refused(tiny_neo, tmp_path, method, floor, message):
    with pytest.raises(ValueError, match=message):
        build(
            method,
            tiny_neo,
            two_sides(tastes(8)),
            tmp_path,
            stakeholders=["dissenter", Stakeholder("a", min_gain=floor)],
        )


def in_other_units(**batch):
    return [100 * score - 7 for score in lower(**batch)]


CORRUPTED = {
    "wild": lambda **batch: [1e9 * score for score in coin(**batch)],
    "reversed": lambda **batch: [-score for score in lower(**batch)],
    "constant": lambda completions, **_: [3.0] * len(completions),
    "infinite": lambda completions, **_: [np.inf, None] * (len(completions) // 2),
}


@pytest.mark.parametrize("corruption", CORRUPTED)
@pytest.mark.slow
def test_one_corrupted_reward_of_three_does_not_move_the_median(tiny_neo, tmp_path, corruption):
    updates = []
    for reward in (lower, [CORRUPTED[corruption], lower, in_other_units]):
        stakeholders = [Stakeholder("a", reward=reward), Stakeholder("b", reward=upper)]
        updates.append(update_of(online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, max_steps=3)))
    assert relative_error(updates[1], updates[0]) < 1e-3


def test_the_median_stays_between_the_honest_members_and_keeps_its_units():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(3, 50))
    later = rng.normal(size=(3, 50)) * [[1], [1], [1e6]] + 2
    median = Median("a", [lambda scores, i=i, **_: scores[i] for i in range(3)])
    median(scores=first, completions=first[0])
    honest = ((later - first.mean(axis=1, keepdims=True)) / first.std(axis=1, keepdims=True))[:2]
    result = np.array(median(scores=later, completions=later[0]))
    assert ((honest.min(axis=0) - 1e-9 <= result) & (result <= honest.max(axis=0) + 1e-9)).all()


def test_a_corrupted_member_cannot_use_an_honest_ones_silence():
    median = Median("a", [lambda scores, i=i, **_: scores[i] for i in range(3)])
    median(scores=[[-1, 1]] * 3, completions="ab")
    assert median(scores=[[None, None], [0.5, 0.5], [1e6, 1.5]], completions="ab") == pytest.approx(
        [np.nan, 1], nan_ok=True
    )


def test_floors_and_medians_resume_exactly(tiny_neo, tmp_path):
    def trainer():
        stakeholders = [Stakeholder("a", reward=[lower, coin, upper]), Stakeholder("b", reward=upper, min_gain=1)]
        saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 6}
        return online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, **saving)

    expected = update_of(trainer())
    assert relative_error(update_of(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-3")), expected) < 1e-5
