"""`weighting="pooled"` against stock TRL with the same arguments, for several stakeholders and several rewards."""

import json
import string

import numpy as np
import pytest
from tiny import dpo_trainer, logged, online_trainer, random_pairs, relative_error, share_of, update_of

from trl_cgao import Stakeholder
from trl_cgao.negotiation.weightings import Pooled

lower, upper = share_of(string.ascii_lowercase), share_of(string.ascii_uppercase)
# Of equal length, since TRL's left padding shifts GPT-Neo's positions.
PROMPTS = [f"say {i:02}" for i in range(16)]
ROWS = [row | {"stakeholder": "small" if i % 4 == 0 else "big"} for i, row in enumerate(random_pairs(20))]


def large(completion_ids, **_):
    return [float(sum(ids) % 50) for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else -2.0 - ids[0] % 5 for ids in completion_ids]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fast_forward": False},
        {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2},
        {"loss_type": ["aot", "sft"], "learning_rate": 0.01},
    ],
    ids=str,
)
def test_dpo_makes_trls_update(tiny_neo, tmp_path, options):
    stock = dpo_trainer(
        tiny_neo, ROWS, tmp_path, stock=True, **{k: options[k] for k in options.keys() - {"fast_forward"}}
    )
    expected = update_of(stock)
    ours = dpo_trainer(tiny_neo, ROWS, tmp_path, weighting="pooled", stakeholders={"big": 1, "small": 5}, **options)
    assert relative_error(update_of(ours), expected) < 1e-4
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-4)
    assert (
        relative_error(update_of(dpo_trainer(tiny_neo, ROWS, tmp_path, weighting="fixed", **options)), expected) > 0.1
    )


def test_dpo_reports_each_stakeholders_part_of_the_rows_as_its_weight(tiny_neo, tmp_path):
    trainer = dpo_trainer(tiny_neo, ROWS, tmp_path, weighting="pooled", per_device_train_batch_size=4)
    trainer.train()
    trainer.save_model()
    record = json.loads((tmp_path / "cgao_run.json").read_text())
    assert record["mean_weights"] == pytest.approx({"big": 0.75, "small": 0.25})
    assert np.mean(logged(trainer, "cgao/weight/small")) == pytest.approx(0.25)
    assert "The weighting was <code>pooled</code>" in (tmp_path / "cgao_report.html").read_text()


def test_a_row_with_several_labels_counts_once_by_the_mean_of_those_trained_for(tiny_neo, tmp_path):
    rows = random_pairs(8)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    as_given, as_flipped = (update_of(dpo_trainer(tiny_neo, own, tmp_path, stock=True)) for own in (rows, flipped))
    labelled = [row | {"preferences": {"a": 1.0, "b": 1.0, "c": 0.0, "watched": 0.0}} for row in rows]
    stakeholders = ["a", "b", "c", Stakeholder("watched", entitlement=0)]
    trainer = dpo_trainer(tiny_neo, labelled, tmp_path, weighting="pooled", stakeholders=stakeholders)
    assert relative_error(update_of(trainer), (2 * as_given + as_flipped) / 3) < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reward_weights": [2.0, -0.1, 0.5]},
        {"reward_weights": [1.0, 0.0, 3.0], "scale_rewards": "batch"},
        {"scale_rewards": "none", "learning_rate": 0.005, "beta": 0.1},
        {"reward_weights": [2.0, -1.0, 0.5], "multi_objective_aggregation": "normalize_then_sum"},
        *(
            {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "length": 100} | by_micro_batch
            for by_micro_batch in ({"loss_type": "bnpo"}, {"top_entropy_quantile": 0.3}, {"entropy_coef": 0.5})
        ),
    ],
    ids=str,
)
def test_grpo_makes_trls_update_and_logs(tiny_neo, tmp_path, options):
    shared = {"rewards": [lower, large, sometimes], "prompts": PROMPTS, "max_steps": 3} | options
    stock = online_trainer("GRPO", tiny_neo, tmp_path, stock=True, **shared)
    expected = update_of(stock)
    ours = online_trainer("GRPO", tiny_neo, tmp_path, weighting="pooled", **shared)
    assert relative_error(update_of(ours), expected) < 1e-4
    for key in ("reward", "reward_std", "rewards/large/mean", "rewards/sometimes/std", "frac_reward_zero_std"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)
    assert len(logged(ours, "cgao/gain/large")) == 3
    assert relative_error(update_of(online_trainer("GRPO", tiny_neo, tmp_path, **shared)), expected) > 0.05


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_the_logged_weights_show_which_raw_reward_dominates(tiny_neo, tmp_path, method):
    def nine_times(**batch):
        return [9 * score for score in lower(**batch)]

    trainer = online_trainer(method, tiny_neo, tmp_path, [lower, nine_times], weighting="pooled")
    trainer.train()
    assert trainer.record()["mean_weights"] == pytest.approx({"share": 0.1, "nine_times": 0.9})


def test_a_reward_that_is_constant_where_it_is_not_missing_still_dominates(tiny_neo, tmp_path):
    def bonus(completion_ids, **_):
        return [100.0 if ids[0] % 2 else None for ids in completion_ids]

    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [lower, bonus], weighting="pooled")
    trainer.train()
    assert trainer.record()["mean_weights"]["bonus"] > 0.99


def test_those_who_labelled_a_row_divide_its_weight(tiny_neo, tmp_path):
    labels = [{"a": 1.0}, {"b": 1.0, "c": 0.0}]
    rows = [row | {"preferences": labels[i % 2]} for i, row in enumerate(random_pairs(8))]
    trainer = dpo_trainer(tiny_neo, rows, tmp_path, weighting=Pooled())
    trainer.train()
    assert trainer.record()["mean_weights"] == pytest.approx({"a": 0.5, "b": 0.25, "c": 0.25})


def test_ppo_trains_one_critic_on_the_raw_weighted_sum(tiny_neo, tmp_path):
    """Without a KL term, and with a critic that is still 0, each token's return is its reply's reward."""
    options = {"weighting": "pooled", "reward_weights": [2.0, -0.1, 0.5], "kl_coef": 0.0, "lam": 1.0}
    trainer = online_trainer("PPO", tiny_neo, tmp_path, [lower, large, sometimes], **options)
    trainer.model.train()
    batch = trainer.make_rollout([{"prompt": prompt} for prompt in PROMPTS[:2] for _ in range(4)])
    replies = [
        ids[mask > 0].tolist() for ids, mask in zip(batch["completion_ids"], batch["completion_mask"], strict=True)
    ]
    rewards = np.array([reward(replies) for reward in (lower, large, sometimes)], dtype=float).T
    assert np.isnan(rewards).any()
    assert batch["returns"][:, 0].flatten().tolist() == pytest.approx(np.nan_to_num(rewards) @ [2, -0.1, 0.5], rel=1e-5)


def test_ppo_does_not_resume_with_another_number_of_critics(tiny_neo, tmp_path):
    options = {"num_ppo_epochs": 1, "save_strategy": "steps", "save_steps": 1}
    online_trainer("PPO", tiny_neo, tmp_path, [lower, upper], **options).train()
    trainer = online_trainer("PPO", tiny_neo, tmp_path, [lower, upper], weighting="pooled", **options)
    with pytest.raises(ValueError, match="another `weighting`"):
        trainer.train(str(tmp_path / "checkpoint-1"))


def test_a_minimum_gain_is_refused(tiny_neo, tmp_path):
    with pytest.raises(ValueError, match="ignores the `min_gain` of 'small'"):
        dpo_trainer(
            tiny_neo, ROWS, tmp_path, weighting="pooled", stakeholders=["big", Stakeholder("small", min_gain=0)]
        )
