import random

import numpy as np
import pytest
import shapiq
from numpy.testing import assert_allclose
from tiny import dpo_trainer, online_trainer, random_pairs, share_of

from trl_cgao import negotiate
from trl_cgao.game import Game, banzhaf, estimate_banzhaf, estimate_shapley, sampled_objection, shapley
from trl_cgao.negotiation.step_game import StepGame


def agreement_of(n, seed=0, common=1.0):
    directions = np.random.default_rng(seed).normal(size=(n, 6)) + [common, 0, 0, 0, 0, 0]
    return directions @ directions.T


@pytest.mark.parametrize(("rule", "index"), [(shapley, "SV"), (banzhaf, "BV")])
def test_values_are_those_of_shapiq(rule, index):
    game = StepGame(agreement_of(9), np.random.default_rng(0).dirichlet(np.ones(9)), 1.0)
    expected = shapiq.ExactComputer(n_players=9, game=game.values)(index, order=1)
    assert_allclose(rule(game), [expected[(player,)] for player in range(9)], atol=1e-7)


def test_twenty_allies_get_exact_values():
    # With one common direction v(S) = w(S)^1.5, so equals get equal parts, which sampling would only come near.
    assert_allclose(negotiate(np.ones((20, 20)), np.zeros(20)).allocation, 1 / 20, rtol=1e-10)


def airport(n):
    """A runway serves all shorter planes. Its Shapley and Banzhaf values have closed forms."""
    costs = np.arange(1, n + 1) / n
    others = np.arange(n)[::-1]
    exact = {estimate_shapley: np.cumsum(1 / n / (others + 1)), estimate_banzhaf: np.cumsum(1 / n / 2.0**others)}
    return Game(n, lambda members: (members * costs).max(axis=1)), exact


@pytest.mark.parametrize("rule", [estimate_shapley, estimate_banzhaf])
def test_the_stated_error_holds_in_repeated_trials(rule):
    game, exact = airport(24)
    estimates = [rule(game, error=0.05, spread=1, confidence=0.9, seed=seed) for seed in range(40)]
    errors = [np.abs(estimate.values - exact[rule]).max() for estimate in estimates]
    assert np.mean(np.array(errors) <= 0.05) >= 0.9
    assert 0 < np.mean(errors) < 0.025
    assert max(estimate.samples for estimate in estimates) <= np.ceil(np.log(4 * 24 / 0.1) / (2 * 0.05**2))


def test_a_smaller_error_or_more_confidence_takes_more_samples():
    # Majority voting has large variances, so the full Hoeffding count is needed.
    game = Game(3, lambda members: (members.sum(axis=1) >= 2) * 1.0)
    counts = [
        estimate_shapley(game, error=e, spread=1, confidence=c).samples
        for e, c in [(0.2, 0.9), (0.2, 0.99), (0.1, 0.9)]
    ]
    assert counts == [np.ceil(np.log(12 / risk) / (2 * e**2)) for e, risk in [(0.2, 0.1), (0.2, 0.01), (0.1, 0.1)]]


@pytest.mark.parametrize("common", [0, 1, 5])
@pytest.mark.parametrize("seed", range(5))
def test_the_step_games_spread_bounds_its_marginal_contributions(seed, common):
    game = StepGame(agreement_of(8, seed, common), np.random.default_rng(seed).dirichlet(np.ones(8)), 2.0)
    assert max(np.ptp(game.marginal_contributions(player)) for player in range(8)) <= game.spread


def test_a_sampled_objection_is_real_and_a_convex_game_has_none():
    majority, equal = Game(31, lambda members: (members.sum(axis=1) > 15) * 1.0), np.full(31, 1 / 31)
    coalition, excess = sampled_objection(majority, equal)
    assert (len(coalition), excess) == (16, pytest.approx(15 / 31))
    assert sampled_objection(Game(31, lambda members: members.mean(axis=1) ** 2), equal) is None


def test_too_many_players_for_an_exact_answer_are_pointed_to_sampling():
    with pytest.raises(ValueError, match="estimate_shapley"):
        shapley(airport(21)[0])


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@pytest.mark.slow
def test_training_with_a_hundred_stakeholders(tiny_neo, tmp_path, method):
    rng = random.Random(0)
    if method == "DPO":
        labels = [{f"s{i}": float(rng.random() < 0.98) for i in range(100)} for _ in range(32)]
        rows = [row | {"preferences": own} for row, own in zip(random_pairs(32), labels, strict=True)]
        trainer = dpo_trainer(tiny_neo, rows, tmp_path)
    else:
        rewards = [share_of(["a", "e", *rng.sample("bcdfghijklmnopqrstuvwxyz", 20)]) for _ in range(100)]
        trainer = online_trainer("GRPO", tiny_neo, tmp_path, rewards, max_steps=4)
    trainer.train()
    trainer.save_record()
    weights = trainer.negotiator.weights
    assert (weights.sum(), len(weights)) == (pytest.approx(1), 100)
    assert np.ptp(weights) > 1e-3
    assert "with 95% confidence, all values are within" in (tmp_path / "cgao_report.html").read_text()
