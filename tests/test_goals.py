"""Goals in a reward's own units, and rewards that count only where another one is above 0."""

import numpy as np
import pytest
from datasets import Dataset
from tiny import ADAM, build, last_rollout, logged, online_trainer, share_of, tastes

from trl_cgao import Stakeholder, evaluate
from trl_cgao.cli.reward_options import RewardOptions
from trl_cgao.report import Result, diagnose, findings, summary
from trl_cgao.rewards.conditions import apply_conditions

lower, upper = share_of("abcdefghijklmnopqrstuvwxyz"), share_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
LEARNING = ADAM | {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 128, "length": 4}
LEARNING |= {"temperature": 1.0, "lr_scheduler_type": "linear", "peft": False}
HELD_OUT = Dataset.from_dict({"prompt": [f"{i}:" for i in range(64)]})


def percent_not_upper(**batch):
    return [100 * (1 - share) for share in upper(**batch)]


def starts_odd(completion_ids, **_):
    return [ids[0] % 2 for ids in completion_ids]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("method", "goal"),
    [("GRPO", {"reward": upper, "at_least": 0.25}), ("PPO", {"reward": percent_not_upper, "at_most": 75})],
    ids=["GRPO at least", "PPO at most"],
)
def test_a_policy_learns_to_meet_a_goal_and_gives_the_rest_to_the_others(tiny_neo, tmp_path, method, goal, seed):
    """At the start, each kind of letter is a tenth of the tokens."""
    options = LEARNING | {"max_steps": 80, "seed": seed} | ({"num_ppo_epochs": 1} if method == "PPO" else {})
    stakeholders = [Stakeholder("lower", reward=lower), Stakeholder("upper", 0, **goal)]
    (trainer := online_trainer(method, tiny_neo, tmp_path, stakeholders=stakeholders, **options)).train()
    metrics = trainer.evaluate(HELD_OUT)
    reached = metrics["eval_cgao/reward/upper"]
    assert 0.2 < (reached if "at_least" in goal else 1 - reached / 100) < 0.5
    assert metrics["eval_cgao/reward/lower"] > 0.4
    assert diagnose(trainer.record()).kind in ("healthy", "saturated")


def test_a_goal_that_is_met_anyway_changes_nothing(tiny_neo, tmp_path):
    def advantages(**goal):
        stakeholders = [Stakeholder("lower", reward=lower), Stakeholder("upper", 0, upper, **goal)]
        (trainer := online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, max_steps=4)).train()
        return last_rollout(trainer)["advantages"].tolist()

    assert advantages(at_most=0.9) == advantages()


def test_a_goal_that_cannot_be_met_is_reported_by_how_much(tiny_neo, tmp_path, caplog):
    stakeholders = [Stakeholder("lower", reward=lower, at_least=0), Stakeholder("<b>", 0, upper, at_least=2)]
    (trainer := online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, max_steps=4)).train()
    assert "A goal is not met on the last rollouts of training: <b> has" in caplog.text
    assert logged(trainer, "cgao/multiplier/<b>")[-1] > 1
    reached = trainer.evaluate(HELD_OUT)["eval_cgao/reward/<b>"]
    missed, met, *_ = findings(Result("", trainer.record()))
    assert f"<b> has {reached:.4g} and needs at least 2, so it misses by {2 - reached:.3g}." in missed.text
    assert "the evaluation set, in the training run: <b> has" in missed.text
    assert missed.is_alarming and not met.is_alarming and "lower has" in met.text
    trainer.save_record()
    page = (tmp_path / "cgao_report.html").read_text()
    assert f"at least 2: missed by {2 - reached:.3g}" in page and "<th>&lt;b&gt;</th>" in page


def test_a_goal_is_judged_by_the_last_rollouts_and_by_the_reward_as_it_is_now(tiny_neo, tmp_path):
    def run(level, steps, checkpoint=None):
        def late(completions, **_):
            return [level * (trainer.state.global_step >= 4)] * len(completions)

        stakeholders = [Stakeholder("lower", reward=lower), Stakeholder("late", 0, late, at_least=0.99)]
        options = {"max_steps": steps, "save_strategy": "steps", "save_steps": 16, "length": 2}
        (trainer := online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, **options)).train(checkpoint)
        return findings(Result("", trainer.record()))[0].text

    assert run(1.0, 16).startswith("Goals that are met")
    assert "late has 0.5 and needs" in run(0.5, 18, checkpoint=True)


@pytest.mark.parametrize(
    ("length", "opening", "is_doubted"),
    [
        (9, "The run met every goal. Every", False),
        (300, "The run missed the goal of b. Every", False),
        (-9, "The", True),
    ],
)
def test_whoever_has_only_a_goal_is_judged_by_it_and_not_by_its_gain(length, opening, is_doubted):
    run = {"method": "GRPO", "step": 50, "history": [], "entitlements": {"a": 1, "b": 0}, "mean_weights": {"a": 1}}
    run |= {"gains": {"a": 1, "b": -1}, "running_errors": dict.fromkeys("ab", (0.1, 19)), "conditions": {"b": "a"}}
    run |= {"goals": {"b": {"at_most": 200}}, "rewards": {"b": {"before": 6, "after": length, "error": 1}}}
    verdict, *notes = summary([Result("", run)])
    assert verdict.startswith(opening) and "Worse off" not in verdict
    assert any("negated cost" in note for note in notes) == is_doubted
    assert "The figures of b cover only the replies that a scored above 0." in notes


def test_a_conditional_cost_ranks_only_the_replies_that_pass(tiny_neo, tmp_path):
    def size(completion_ids, **_):
        return [sum(ids) for ids in completion_ids]

    stakeholders = [Stakeholder("odd", 0, starts_odd), Stakeholder("small", reward=size, cost=True, only_if="odd")]
    options = {"max_steps": 1, "num_generations": 16, "per_device_train_batch_size": 16, "save_strategy": "no"}
    (trainer := online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, **options)).train()
    rollout = last_rollout(trainer)
    passes, sizes = rollout["completion_ids"][:, 0] % 2 == 1, rollout["completion_ids"].sum(dim=1)
    assert rollout["advantages"][~passes].abs().max() < 1e-6
    assert np.corrcoef(rollout["advantages"][passes], sizes[passes])[0, 1] == pytest.approx(-1)
    assert logged(trainer, "rewards/small/mean") == pytest.approx([sizes[passes].float().mean().item()])


def test_conditions_chain_and_a_missing_score_fails_them():
    stakeholders = [Stakeholder("c", only_if="b"), Stakeholder("b", only_if="a"), Stakeholder("a")]
    rewards = np.array([[5, 1, 1], [5, 1, 0], [5, -1, 1], [5, 1, np.nan]])
    np.testing.assert_array_equal(apply_conditions(rewards, stakeholders)[:, 0], [5, np.nan, np.nan, np.nan])


def test_evaluate_applies_conditions_and_gives_raw_rewards(tiny_neo, tmp_path):
    def parity(**batch):
        return [7 + 100 * (1 - is_odd) for is_odd in starts_odd(**batch)]

    (trainer := online_trainer("GRPO", tiny_neo, tmp_path, lower)).save_model()
    stakeholders = [Stakeholder("odd", reward=starts_odd), Stakeholder("b", reward=parity, cost=True, only_if="odd")]
    result = evaluate(trainer.args.output_dir, HELD_OUT, stakeholders, max_new_tokens=2)
    own = result["models"][0]["replies"]["stakeholders"]["b"]
    assert (own["reference_reward"]["value"], own["reward"]["value"]) == pytest.approx((7, 7))


def test_recipes_take_goals_and_conditions():
    options = RewardOptions.__new__(RewardOptions)
    settings = {"function": "math:sqrt", "entitlement": 0, "at_most": "2e2", "only_if": "correct"}
    stakeholder = options.stakeholder("brief", settings)
    assert (stakeholder.at_most, stakeholder.cost, stakeholder.only_if) == (200, True, "correct")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at_least": "1"}, "finite number"),
        ({"at_least": 1, "at_most": 2}, "only one of"),
        ({"at_least": 1, "cost": True}, "must be `at_most`"),
        ({"at_least": 1, "reward": [lower, upper]}, "no units"),
        ({"only_if": "nobody"}, r"must be one of \['a'\]"),
        ({"only_if": "a"}, "leads back to itself"),
    ],
)
def test_goals_and_conditions_that_make_no_sense_are_refused(tiny_neo, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        stakeholders = [Stakeholder("a", reward=lower, only_if="b"), Stakeholder("b", **{"reward": upper} | options)]
        online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders)


@pytest.mark.parametrize("option", [{"at_least": 0.5}, {"only_if": "a"}], ids=str)
def test_trainers_that_would_ignore_them_refuse_them(tiny_neo, tmp_path, option):
    with pytest.raises(ValueError, match="for PPO and GRPO"):
        build("DPO", tiny_neo, tastes(8), tmp_path, stakeholders=["a", Stakeholder("b", **option)])
    stakeholders = [Stakeholder("a", reward=lower), Stakeholder("b", reward=upper, **option)]
    with pytest.raises(ValueError, match=f"ignores the `{next(iter(option))}`"):
        online_trainer("GRPO", tiny_neo, tmp_path, stakeholders=stakeholders, weighting="pooled")
