import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import softmax

from trl_cgao import Stakeholder, negotiate
from trl_cgao.negotiation.negotiator import GradientNegotiator, Measurement, RewardNegotiator
from trl_cgao.negotiation.options import NegotiationOptions
from trl_cgao.negotiation.powers import bargaining_powers
from trl_cgao.negotiation.step_game import StepGame
from trl_cgao.negotiation.weightings import WEIGHTINGS

every_weighting = pytest.mark.parametrize("weighting", list(WEIGHTINGS))
DIRECTIONS = np.array([[1.0, 0.2, 0], [0.9, 0.1, 0.3], [-0.5, 0.8, 0.1]])
AGREEMENT, GAINS = DIRECTIONS @ DIRECTIONS.T, np.array([0.3, 0.25, -0.05])


def bandit_gains(rewards, steps=60, **options):
    """Train a softmax policy on (stakeholders, prompts, arms) rewards by natural gradient, and return the gains."""
    rewards = (rewards - rewards.mean(2, keepdims=True)) / np.sqrt(rewards.var(2).mean(1))[:, None, None]
    logits, earlier = np.zeros(rewards.shape[1:]), {}
    for _ in range(steps):
        policy = softmax(logits, axis=1)
        expected = (policy * rewards).sum(2, keepdims=True)
        advantages = rewards - expected
        agreement = np.einsum("ipa,jpa,pa->ij", advantages, advantages, policy) / len(policy)
        outcome = negotiate(agreement, expected.mean((1, 2)), **earlier, **options)
        earlier = {"previous_weights": outcome.weights, "debts": outcome.debts}
        logits += 0.03 * np.tensordot(outcome.weights, advantages, 1)
    return (softmax(logits, axis=1) * rewards).sum(2).mean(1)


def four_against_one(seed):
    common, *own = np.random.default_rng(seed).normal(size=(6, 20, 16))
    return np.stack([common + 0.3 * taste for taste in own[:4]] + [-0.6 * common + 0.8 * own[4]])


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_dissenter_gains_by_default_and_loses_under_uniform_weights(seed):
    assert bandit_gains(four_against_one(seed), weighting="fixed")[4] < -0.2
    assert bandit_gains(four_against_one(seed), fairness_weight=0, consensus_weight=0)[4] < -0.2
    assert bandit_gains(four_against_one(seed)).min() > 0.2


@pytest.mark.parametrize("weighting", ["nash", "worst_group"])
def test_the_rival_weightings_protect_the_dissenter_too(weighting):
    assert bandit_gains(four_against_one(0), weighting=weighting).min() > 0.1


@every_weighting
def test_a_higher_entitlement_brings_a_higher_gain(weighting):
    rewards = four_against_one(0)[3:]
    # `worst_group` swings around a lopsided target, so where it ends up there depends on the last step.
    claims = (0.5, 1, 2) if weighting == "worst_group" else (0.5, 1, 2, 4)
    gains = [bandit_gains(rewards, entitlements=[1, claim], weighting=weighting)[1] for claim in claims]
    assert (np.diff(gains) > 0.01).all()


@pytest.mark.parametrize("option", ["fairness_weight", "consensus_weight"])
def test_each_loss_moves_the_weights_towards_the_worst_off(option):
    off = {"fairness_weight": 0, "consensus_weight": 0}
    without, with_it = negotiate(AGREEMENT, GAINS, **off), negotiate(AGREEMENT, GAINS, **off | {option: 1})
    assert_allclose(without.weights, without.shares)
    assert with_it.weights[2] > without.weights[2] + 0.1


def test_the_logged_losses_are_log_losses_by_entitlement_and_by_power():
    gains, w = np.array([0.3, 0.2, 0.1]), np.array([0.5, 0.3, 0.2])
    outcome = negotiate(AGREEMENT, gains, w)
    assert outcome.fairness_loss == pytest.approx(-w @ np.log(gains / 0.25))
    assert outcome.consensus_loss == pytest.approx(-outcome.powers @ np.log(gains / 0.25))


def test_the_weights_settle_where_the_two_losses_are_lowest():
    outcome, learnable = negotiate(AGREEMENT, np.zeros(3)), np.array([1, 0.5, 0.2])
    options = {"fairness_weight": 2e4, "consensus_weight": 3e4, "entitlements": [0.5, 0.3, 0.2]}
    gains = np.zeros(3)
    for _ in range(2000):
        gains += 0.05 * (learnable * outcome.weights - gains)
        outcome = negotiate(AGREEMENT, gains, debts=outcome.debts, **options)
    # A weight is its claim over its gain, up to a common factor.
    claims = 2 * np.array(options["entitlements"]) + 3 * outcome.powers
    assert_allclose(outcome.weights * gains / claims, np.mean(outcome.weights * gains / claims), rtol=0.01)


def gains_of_opponents(seed, cosine, lengths, steps=300, noise=0.0):
    """Two stakeholders' true gains after each step along their weighted gradients, measured with `noise` per sample."""
    rng, names = np.random.default_rng(seed), [Stakeholder("a"), Stakeholder("b")]
    directions = np.array([[1, 0], [cosine, (1 - cosine**2) ** 0.5]]) * np.array(lengths)[:, None]
    negotiator, position, path = GradientNegotiator(names, NegotiationOptions(gain_floor=0.02), 2), np.zeros(2), []
    for _ in range(steps):
        samples = directions @ position + noise * rng.normal(size=(16, 2))
        negotiator.update(Measurement(np.full(2, 16), samples.sum(0), (samples**2).sum(0), 16 * directions))
        position += 0.02 * negotiator.weights @ directions
        path.append(directions @ position)
    return np.array(path)


@pytest.mark.parametrize("seed", range(3))
def test_an_early_loss_is_repaid_between_near_opposites_and_does_not_come_back(seed):
    path = gains_of_opponents(seed, -0.9, [1, 0.4], noise=0.1)
    assert path[:20, 1].min() < -0.005
    assert path[150:].min() > 0.01
    # The two normalised gains end about equal.
    assert 0.5 < path[-1, 1] / 0.4 / path[-1, 0] < 2


def test_the_gains_do_not_swing():
    assert (np.diff(gains_of_opponents(0, -0.9, [1, 0.4])[150:], axis=0) > 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_momentum_and_a_constant_learning_rate_start_no_swing(seed):
    """As in DPO, each of two opponents pulls the one margin towards its side, and less the further it already is."""
    rng, names = np.random.default_rng(seed), [Stakeholder("a"), Stakeholder("b")]
    negotiator = GradientNegotiator(names, NegotiationOptions(gain_floor=0.02, decay=0.95), 1)
    sides, margin, momentum, gains = np.array([1.0, -1.0]), 0.5, 0.0, []
    for _ in range(300):
        momentum += 0.1 * (negotiator.weights @ (sides - np.tanh(margin / 2)) - momentum)
        margin += 0.3 * momentum
        gains.append(np.tanh(margin / 2))
        samples = sides * gains[-1] + 0.1 * rng.normal(size=(16, 2))
        negotiator.update(Measurement(np.full(2, 16), samples.sum(0), (samples**2).sum(0), 16 * sides[:, None]))
    assert np.std(gains[150:]) < 0.06


def test_gains_that_are_only_noise_move_no_weight():
    moved = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        negotiator = RewardNegotiator([Stakeholder(name) for name in "abc"], NegotiationOptions())
        for samples in rng.normal(size=(25, 3, 16)):
            negotiator.update(Measurement(np.full(3, 16), samples.sum(1), (samples**2).sum(1), np.eye(3)))
        moved += np.ptp(negotiator.mean_weights) > 1e-9
    assert moved <= 3


def test_larger_errors_make_the_weights_react_less():
    weights = [negotiate(np.eye(2), [0.2, 0.0], gain_errors=[error] * 2).weights[1] for error in (0, 0.02, 10)]
    assert weights[0] > weights[1] + 0.1 > weights[2] + 0.2
    assert weights[2] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_bargaining_with_the_powers_makes_the_worst_share_as_large_as_it_can_be(seed):
    rng = np.random.default_rng(seed)
    directions, w = rng.normal(size=(5, 8)) * rng.uniform(0.2, 2, (5, 1)), rng.dirichlet(np.full(5, 9))
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True) / w[:, None]
    powers, start = bargaining_powers(1e6 * directions @ directions.T, w), np.linalg.pinv(directions).sum(axis=1)
    nash = minimize(lambda d: d @ d / 2 - powers @ np.log(np.maximum(directions @ d, 1e-9)), start, tol=1e-12).x
    shortest = minimize(lambda d: d @ d, start, constraints={"type": "ineq", "fun": lambda d: units @ d - 1}, tol=1e-12)
    assert (units @ nash).min() / np.linalg.norm(nash) == pytest.approx(shortest.fun**-0.5, rel=1e-3)


def test_allies_split_one_power():
    assert_allclose(negotiate([[1, 1, 0], [1, 1, 0], [0, 0, 9]], np.zeros(3)).powers, [0.25, 0.25, 0.5], atol=0.01)


def test_an_easy_stakeholder_is_not_held_down_to_the_gain_of_a_hard_one():
    gains, learnable, debts = np.zeros(2), np.array([1, 0.3]), None
    for _ in range(100):
        outcome = negotiate(np.eye(2), gains, debts=debts)
        gains, debts = gains + 0.05 * learnable**2 * outcome.weights, outcome.debts
    easy, hard = gains / learnable
    # Equal gains would leave the easy one with 0.3 times the other's share.
    assert easy / hard == pytest.approx(1, abs=0.2)


def test_noise_in_the_gradients_does_not_cost_a_loser_its_claim():
    negotiator = GradientNegotiator([Stakeholder("winner"), Stakeholder("loser")], NegotiationOptions(), 64)
    rng = np.random.default_rng(0)
    for _ in range(40):
        negotiator.update(Measurement(np.full(2, 8), np.array([0.8, -0.8]), np.full(2, 0.1), rng.normal(size=(2, 64))))
    assert negotiator.mean_weights[1] > 0.8


def test_nash_weights_solve_the_bargaining_equation_whatever_the_gains():
    w = np.array([0.5, 0.3, 0.2])
    c = negotiate(AGREEMENT, GAINS, w, weighting="nash").weights
    ratio = (AGREEMENT / np.diag(AGREEMENT).mean() + 0.02 * np.eye(3)) @ c * c / w
    assert_allclose(ratio, ratio[0], rtol=1e-5)
    assert_allclose(negotiate(AGREEMENT, -GAINS, w, weighting="nash").weights, c)


def test_independent_equals_add_up_allies_gain_and_opponents_lose():
    def surplus(cosine):
        game = StepGame(np.array([[1, cosine], [cosine, 1]]), np.array([0.5, 0.5]), 1.0)
        return game.value([0, 1]) - game.value([0]) - game.value([1])

    assert surplus(0) == pytest.approx(0)
    assert surplus(1) == pytest.approx(1 - 0.5**0.5)
    assert surplus(-1) == pytest.approx(-(0.5**0.5))


def test_a_coalition_is_worth_its_best_step_less_its_members_losses():
    w = np.array([0.5, 0.4, 0.1])
    step = w @ DIRECTIONS / np.linalg.norm(w @ DIRECTIONS)
    gains = w * (DIRECTIONS @ step)
    assert gains[2] < 0
    assert StepGame(AGREEMENT, w, 3.0).value(range(3)) == pytest.approx(gains.sum() + 3 * gains[2])


def test_allies_form_a_coalition_and_voting_blends_the_shares():
    assert negotiate(AGREEMENT, GAINS).coalitions == [(0, 1), (2,)]
    assert negotiate(AGREEMENT, GAINS).objection is None
    directions = np.random.default_rng(0).normal(size=(4, 5)) + [2, 0, 0, 0, 0]
    shares = [negotiate(directions @ directions.T, np.zeros(4), voting_weight=v).shares for v in (0, 0.5, 1)]
    assert np.abs(shares[0] - shares[2]).max() > 1e-4
    assert_allclose(shares[1], (shares[0] + shares[2]) / 2)


@pytest.mark.parametrize("weighting", ["cgao", "nash", "fixed"])
def test_without_a_signal_a_stakeholder_keeps_its_entitlement(weighting):
    assert_allclose(negotiate(np.zeros((3, 3)), np.zeros(3), [2, 1, 1], weighting=weighting).weights, [0.5, 0.25, 0.25])
    silent = np.pad(AGREEMENT, (0, 1))
    assert negotiate(silent, [*GAINS, 0], [1, 1, 1, 2], weighting=weighting).weights[3] == pytest.approx(0.4)


@every_weighting
def test_a_monitored_stakeholder_changes_nothing(weighting):
    directions = np.vstack([DIRECTIONS, [-9, 3, 1]])
    watched = negotiate(directions @ directions.T, [*GAINS, -5], [1, 1, 1, 0], weighting=weighting)
    assert_allclose(watched.weights, [*negotiate(AGREEMENT, GAINS, weighting=weighting).weights, 0], atol=1e-8)


@every_weighting
def test_order_and_scale_do_not_matter(weighting):
    order, w = [2, 0, 1], np.array([1.0, 2, 3])
    moved = negotiate(1e-20 * AGREEMENT[np.ix_(order, order)], GAINS[order], 1e9 * w[order], weighting=weighting)
    assert_allclose(moved.weights, negotiate(AGREEMENT, GAINS, w, weighting=weighting).weights[order], atol=1e-8)


@every_weighting
@pytest.mark.parametrize(
    ("agreement", "gains", "entitlements"),
    [
        ([[3.0]], [-1], None),
        ([[1, -1], [-1, 1]], [0, 0], None),
        ([[1, -1], [-1, 1]], [1e9, -1e9], [1, 1e-12]),
        ([[1, 1], [1, 1]], [1, 0], [1e300, 1e-300]),
        ([[1e-300, 0], [0, 1e300]], [0, 0], None),
        (np.ones((40, 40)), np.linspace(-1, 1, 40), None),
    ],
)
def test_extreme_inputs_give_proper_weights(weighting, agreement, gains, entitlements):
    weights = negotiate(agreement, gains, entitlements, weighting=weighting, voting_weight=0.5).weights
    assert (weights >= 0).all()
    assert weights.sum() == pytest.approx(1)


@every_weighting
@given(n=st.integers(1, 6), data=st.data())
def test_any_input_gives_proper_weights(weighting, n, data):
    numbers, strengths = st.floats(-1e6, 1e6), st.sampled_from([0, 1e-3, 1, 1e4])
    outcome = negotiate(
        data.draw(arrays(float, (n, n), elements=numbers)),
        data.draw(arrays(float, n, elements=numbers)),
        data.draw(arrays(float, n, elements=st.floats(0, 1e6)).filter(np.any)),
        weighting=weighting,
        **{name: data.draw(strengths) for name in ("fairness_weight", "consensus_weight", "conflict_weight")},
    )
    assert (outcome.weights >= 0).all()
    assert (outcome.weights.sum(), outcome.shares.sum()) == pytest.approx((1, 1))
    assert np.isfinite([outcome.fairness_loss, outcome.consensus_loss]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agreement": np.eye(2)}, r"`agreement` must have shape \(3, 3\)"),
        ({"gains": [0, np.nan, 0]}, "`gains` must be finite"),
        ({"entitlements": [1, -1, 1]}, "`entitlements` must be at least 0"),
        ({"entitlements": [0, 0, 0]}, "not all 0"),
        ({"weighting": "fair"}, "`weighting` must be one of"),
        ({"voting_weight": 2}, "`voting_weight` .* at most 1"),
        ({"gain_floor": 0}, "`gain_floor` .* above 0"),
        ({"debts": [0, 0]}, r"`debts` must have shape \(3,\)"),
        ({"fairnes_weight": 1}, "fairnes_weight"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        negotiate(**{"agreement": AGREEMENT, "gains": GAINS} | arguments)


def test_the_maths_imports_without_torch():
    code = "import sys, trl_cgao.game; from trl_cgao import negotiate, Stakeholder; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
