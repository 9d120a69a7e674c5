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
from trl_cgao.negotiation.negotiator import GradientNegotiator, Measurement
from trl_cgao.negotiation.options import NegotiationOptions
from trl_cgao.negotiation.powers import bargain
from trl_cgao.negotiation.step_game import StepGame
from trl_cgao.negotiation.weightings import WEIGHTINGS

every_weighting = pytest.mark.parametrize("weighting", list(WEIGHTINGS))
DIRECTIONS = np.array([[1.0, 0.2, 0], [0.9, 0.1, 0.3], [-0.5, 0.8, 0.1]])
AGREEMENT, GAINS = DIRECTIONS @ DIRECTIONS.T, np.array([0.3, 0.25, -0.05])


def bandit_gains(rewards, steps=60, **options):
    """Train a softmax policy on (stakeholders, prompts, arms) rewards by natural gradient, and return the gains."""
    rewards = (rewards - rewards.mean(2, keepdims=True)) / np.sqrt(rewards.var(2).mean(1))[:, None, None]
    logits, weights = np.zeros(rewards.shape[1:]), None
    for _ in range(steps):
        policy = softmax(logits, axis=1)
        expected = (policy * rewards).sum(2, keepdims=True)
        advantages = rewards - expected
        agreement = np.einsum("ipa,jpa,pa->ij", advantages, advantages, policy) / len(policy)
        weights = negotiate(agreement, expected.mean((1, 2)), previous_weights=weights, **options).weights
        logits += 0.03 * np.tensordot(weights, advantages, 1)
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


@pytest.mark.parametrize(
    ("option", "loss"), [("fairness_weight", "fairness_loss"), ("consensus_weight", "consensus_loss")]
)
def test_each_loss_moves_the_weights_towards_the_worst_off(option, loss):
    off = {"fairness_weight": 0, "consensus_weight": 0}
    without, with_it = negotiate(AGREEMENT, GAINS, **off), negotiate(AGREEMENT, GAINS, **off | {option: 1})
    assert_allclose(without.weights, without.shares)
    assert with_it.weights[2] > without.weights[2] + 0.1
    assert getattr(with_it, loss) < getattr(without, loss)


def test_weights_minimise_the_documented_objective():
    w, eta, delta, gamma = np.array([0.5, 0.3, 0.2]), 0.7, 2.0, 3.0
    outcome = negotiate(AGREEMENT, GAINS, w, lookahead=eta, fairness_weight=delta, consensus_weight=gamma)
    scaled, s = AGREEMENT / np.diag(AGREEMENT).mean() + 0.02 * np.eye(3), outcome.shares

    def objective(c):
        p = GAINS / (np.abs(GAINS).mean() + 0.05) + eta * scaled @ c
        log = [np.log(x) if x > 0.25 else np.log(0.25) + 4 * (x - 0.25) - 8 * (x - 0.25) ** 2 for x in p]
        return eta / 2 * (c - s) @ scaled @ (c - s) - delta * w @ log - gamma * outcome.powers @ log

    best = minimize(objective, s, method="SLSQP", bounds=[(0.1 * share, None) for share in s], tol=1e-14).x
    assert_allclose(outcome.weights, best / best.sum(), atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_bargaining_with_the_powers_makes_the_worst_share_as_large_as_it_can_be(seed):
    rng = np.random.default_rng(seed)
    directions, w = rng.normal(size=(5, 8)) * rng.uniform(0.2, 2, (5, 1)), rng.dirichlet(np.full(5, 9))
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True) / w[:, None]
    powers, start = bargain(directions @ directions.T, w).powers, np.linalg.pinv(directions).sum(axis=1)
    nash = minimize(lambda d: d @ d / 2 - powers @ np.log(np.maximum(directions @ d, 1e-9)), start, tol=1e-12).x
    shortest = minimize(lambda d: d @ d, start, constraints={"type": "ineq", "fun": lambda d: units @ d - 1}, tol=1e-12)
    assert (units @ nash).min() / np.linalg.norm(nash) == pytest.approx(shortest.fun**-0.5, rel=1e-3)


def test_tension_is_one_among_independent_stakeholders_and_grows_between_opponents():
    assert bargain(np.diag([1.0, 4, 9]), np.array([0.5, 0.3, 0.2])).tension == pytest.approx(1)
    assert bargain(np.array([[1, -0.9], [-0.9, 1]]), np.full(2, 0.5)).tension == pytest.approx(10)
    weights = [negotiate([[1, -0.9], [-0.9, 1]], [0.1, -0.1], damped=damped).weights[1] for damped in (True, False)]
    assert 0.5 < weights[0] < weights[1]


def test_allies_split_one_power():
    assert_allclose(negotiate([[1, 1, 0], [1, 1, 0], [0, 0, 9]], np.zeros(3)).powers, [0.25, 0.25, 0.5], atol=0.01)


def test_an_easy_stakeholder_is_not_held_down_to_the_gain_of_a_hard_one():
    gains, learnable = np.zeros(2), np.array([1, 0.3])
    for _ in range(100):
        gains += 0.05 * learnable**2 * negotiate(np.eye(2), gains).weights
    easy, hard = gains / learnable
    # Equal gains would leave the easy one with 0.3 times the other's share.
    assert 1 < easy / hard < 1.6


def test_noise_in_the_gradients_does_not_cost_a_loser_its_claim():
    negotiator = GradientNegotiator([Stakeholder("winner"), Stakeholder("loser")], NegotiationOptions(), 64)
    rng = np.random.default_rng(0)
    for _ in range(40):
        negotiator.update(Measurement(np.full(2, 8), np.array([0.8, -0.8]), rng.normal(size=(2, 64))))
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


def test_a_fading_signal_leads_smoothly_to_the_entitlement():
    weights = [negotiate(np.diag([1, 1, signal]), [0.3, 0.3, 0]).weights[2] for signal in (-1e-4, 1e-4, 0.1)]
    assert weights[:2] == pytest.approx([1 / 3, 1 / 3], abs=0.01)
    assert weights[2] > 0.7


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
        ({"lookahead": 0}, "`lookahead` .* above 0"),
        ({"fairnes_weight": 1}, "fairnes_weight"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        negotiate(**{"agreement": AGREEMENT, "gains": GAINS} | arguments)


def test_the_maths_imports_without_torch():
    code = "import sys, trl_cgao.game; from trl_cgao import negotiate, Stakeholder; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
