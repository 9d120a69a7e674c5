"""How often the report's verdicts are wrong, on simulated results whose truth is known."""

import numpy as np
import pytest
from tiny import dpo_trainer, tastes

from trl_cgao import Stakeholder
from trl_cgao.negotiation.negotiator import GradientNegotiator, Measurement, RewardNegotiator
from trl_cgao.negotiation.options import NegotiationOptions
from trl_cgao.report import Result, summary
from trl_cgao.rewards.meter import RewardMeter
from trl_cgao.trainers.held_out import gain_metrics
from trl_cgao.trainers.recording import running_errors

RUNS = 2000


def verdict_on(gains):
    """From the test gains (prompts, stakeholders) of a run."""
    names, logs = [f"s{i}" for i in range(gains.shape[1])], {"step": 1}
    for name, own in zip(names, gains.T, strict=True):
        logs |= {f"test_cgao/{key}/{name}": value for key, value in gain_metrics(own, np.arange(len(own))).items()}
    run = {"method": "DPO", "step": 1, "entitlements": dict.fromkeys(names, 1), "history": [logs]}
    return summary([Result("", run)])[0]


def claims_an_effect(verdict):
    return not verdict.startswith("No stakeholder's gain can be told from noise")


@pytest.mark.parametrize(("prompts", "stakeholders"), [(12, 2), (32, 3), (100, 8)])
@pytest.mark.parametrize("kind", ["continuous", "right or wrong"])
def test_without_an_effect_one_run_in_twenty_claims_one(prompts, stakeholders, kind):
    rng, shape = np.random.default_rng(0), (RUNS, prompts, stakeholders)
    runs = (
        rng.normal(size=shape)
        if kind == "continuous"
        else 1.0 * rng.integers(2, size=shape) - rng.integers(2, size=shape)
    )
    # 5%, and two standard errors of this simulation.
    assert np.mean([claims_an_effect(verdict_on(gains)) for gains in runs]) <= 0.05 + 2 * (0.05 * 0.95 / RUNS) ** 0.5


def test_a_loss_of_three_standard_errors_is_named_in_four_runs_of_five():
    runs = np.random.default_rng(0).normal(size=(RUNS, 100, 2)) - [0.3, 0]
    assert np.mean(["Worse off: s0" in verdict_on(gains) for gains in runs]) >= 0.8


@pytest.mark.parametrize("are_new", [False, True], ids=["the same prompts", "new prompts"])
def test_running_gains_allow_for_the_sampled_reference(are_new):
    """The baseline's error does not average out, however long the run is. Prompts differ more than replies do."""
    claims = 0
    for rng in map(np.random.default_rng, range(40)):
        meter, keys, luck = RewardMeter(2), np.repeat(np.arange(4), 32), 3 * rng.normal(size=(64, 2))
        negotiator = RewardNegotiator([Stakeholder("a"), Stakeholder("b")], NegotiationOptions(weighting="fixed"))
        meter.reference.add(keys.tolist(), luck[keys] + rng.normal(size=(128, 2)))
        for _ in range(15):
            keys = keys + 4 * are_new
            rewards = luck[keys] + rng.normal(size=(128, 2))
            negotiator.update(meter.measure(keys.tolist(), rewards, 32, negotiator.gains))
        run = {"method": "GRPO", "step": 15, "entitlements": {"a": 1, "b": 1}, "history": []}
        run |= {"gains": dict(zip("ab", negotiator.gains, strict=True)), "running_errors": running_errors(negotiator)}
        claims += claims_an_effect(summary([Result("", run)])[0])
    assert claims <= 4


def test_fourteen_right_against_eighteen_of_32_is_no_loss():
    # The worst case: the two models differ only on the four prompts that were lost.
    assert not claims_an_effect(verdict_on(-1.0 * (np.arange(32) < 4)[:, None]))


def test_an_unchanged_model_has_no_loser_and_is_not_healthy(tiny_neo, tmp_path):
    (trainer := dpo_trainer(tiny_neo, tastes(96), tmp_path, learning_rate=0.0)).train()
    verdict, *findings = summary([Result("", trainer.record())])
    assert "Worse off" not in verdict and "Better off" not in verdict
    assert any("stalled" in finding for finding in findings)


@pytest.mark.parametrize("cosine", [1.0, -0.6])
def test_the_interval_of_a_cosine_holds_the_true_one(cosine):
    rng, means, hits = np.random.default_rng(0), np.array([[1, 0], [cosine, (1 - cosine**2) ** 0.5]]), []
    for _ in range(50):
        negotiator = GradientNegotiator([Stakeholder("a"), Stakeholder("b")], NegotiationOptions(decay=0.95), width=20)
        for gradients in np.pad(means, [(0, 0), (0, 18)]) + rng.normal(size=(60, 2, 20)):
            negotiator.update(Measurement(np.ones(2), np.zeros(2), np.zeros(2), gradients))
        estimate, reach = negotiator.cosines[0, 1]
        hits += [abs(estimate - cosine) <= reach] if np.isfinite(reach) else []
    assert len(hits) > 35
    assert np.mean(hits) > 0.9


def test_raters_with_the_same_labels_are_never_shown_in_conflict(tiny_neo, tmp_path):
    rows = [row | {"preferences": {name: row["preferences"]["a"]}} for row in tastes(160) for name in ("one", "two")]
    (trainer := dpo_trainer(tiny_neo, rows, tmp_path, learning_rate=0.01)).train()
    cosine, reach = trainer.record()["cosines"][0][1]
    assert cosine + reach > 0.9
