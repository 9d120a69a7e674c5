from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.optimize import linprog

from trl_cgao.game import Game, banzhaf, form_coalitions, in_core, least_core, shapley, strongest_objection


def tables(n):
    values = arrays(float, 2**n - 1, elements=st.integers(-100, 100).map(lambda k: k / 10), fill=st.nothing())
    return values.map(lambda rest: np.append(0, rest))


any_table = st.integers(1, 5).flatmap(tables)
both_rules = pytest.mark.parametrize("rule", [shapley, banzhaf])


def voting(quota, votes):
    return Game.from_function(len(votes), lambda coalition: sum(votes[i] for i in coalition) >= quota)


def partitions(players):
    if not players:
        yield []
        return
    for rest in partitions(players[1:]):
        yield [[players[0]], *rest]
        for i, block in enumerate(rest):
            yield [*rest[:i], [players[0], *block], *rest[i + 1 :]]


def test_majority_game_has_an_empty_core():
    game = voting(2, [1, 1, 1])
    assert least_core(game).epsilon == pytest.approx(1 / 3)
    assert_allclose(least_core(game).allocation, 1 / 3)
    assert strongest_objection(game, [0.5, 0.3, 0.2]) == ((1, 2), pytest.approx(0.5))


def test_airport_costs():
    costs = [8, 11, 13, 18]
    assert_allclose(shapley(Game.from_function(4, lambda planes: max(costs[i] for i in planes))), [2, 3, 4, 9])


def test_un_security_council():
    assert_allclose(shapley(voting(39, [7] * 5 + [1] * 10)), [421 / 2145] * 5 + [4 / 2145] * 10)


def test_eec_council_of_1958():
    game = voting(12, [4, 4, 4, 2, 2, 1])
    assert_allclose(banzhaf(game, normalize=True), np.array([5, 5, 5, 3, 3, 0]) / 21)
    assert_allclose(banzhaf(game), np.array([10, 10, 10, 6, 6, 0]) / 32)


def test_glove_game_has_one_point_in_its_core():
    game = Game.from_table({(0, 1): 1, (0, 2): 1, (0, 1, 2): 1})
    assert least_core(game).epsilon == 0
    assert in_core(game, [1, 0, 0])
    assert not in_core(game, shapley(game))
    assert not in_core(game, [1, 1, 1])


@given(any_table)
def test_shapley_is_the_mean_over_arrival_orders_and_efficient(table):
    game = Game.from_table(table)
    contributions = [
        [game.value(order[: order.index(i) + 1]) - game.value(order[: order.index(i)]) for i in range(game.n)]
        for order in permutations(range(game.n))
    ]
    assert_allclose(shapley(game), np.mean(contributions, axis=0), atol=1e-9)
    assert shapley(game).sum() == pytest.approx(table[-1])


@both_rules
@given(table=any_table, data=st.data())
def test_symmetry(rule, table, data):
    game = Game.from_table(table)
    order = data.draw(st.permutations(range(game.n)))
    assert_allclose(rule(game.subgame(order)), rule(game)[order], atol=1e-9)


@both_rules
@given(table=any_table, worth=st.integers(-3, 3))
def test_a_dummy_gets_its_own_worth_and_changes_nothing(rule, table, worth):
    with_dummy = Game.from_table(np.concatenate([table, table + worth]))
    assert_allclose(rule(with_dummy), [*rule(Game.from_table(table)), worth], atol=1e-9)


@both_rules
@given(first=tables(4), second=tables(4))
def test_linearity(rule, first, second):
    separately = 2 * rule(Game.from_table(first)) + rule(Game.from_table(second))
    assert_allclose(rule(Game.from_table(2 * first + second)), separately, atol=1e-9)


@both_rules
def test_sampling_approaches_the_exact_values(rule):
    game = voting(12, [4, 4, 4, 2, 2, 1])
    assert_allclose(rule(game, samples=2000), rule(game), atol=0.02)


@given(st.integers(2, 6).flatmap(tables))
def test_least_core_equals_the_full_linear_program(table):
    game = Game.from_table(table)
    rows = [[-(mask >> i & 1) for i in range(game.n)] + [-1] for mask in range(1, len(table) - 1)]
    full = linprog([0] * game.n + [1], rows, -table[1:-1], [[1] * game.n + [0]], table[-1:], bounds=(None, None))
    result = least_core(game)
    assert result.epsilon == pytest.approx(full.fun, abs=1e-6)
    assert in_core(game, result.allocation) == (result.epsilon <= 0)


@given(arrays(float, 5, elements=st.floats(0, 5)))
def test_shapley_value_of_a_convex_game_is_in_the_core(sizes):
    game = Game(5, lambda members: (members @ sizes) ** 2)
    assert in_core(game, shapley(game))


@given(any_table)
def test_coalitions_are_the_best_partition(table):
    game = Game.from_table(table)
    formed = form_coalitions(game)
    assert sorted(sum(formed, ())) == list(range(game.n))
    best = max(sum(map(game.value, partition)) for partition in partitions(list(range(game.n))))
    assert sum(map(game.value, formed)) == pytest.approx(best, abs=1e-6)


@pytest.mark.parametrize("n", [9, 30])
def test_allies_find_each_other_and_independent_players_stay_apart(n):
    party = np.arange(n) % 3
    liking = np.where(party[:, None] == party, 1.0, -1.0)
    allies = Game(n, lambda members: ((members @ liking) * members).sum(axis=1))
    assert form_coalitions(allies) == [tuple(range(first, n, 3)) for first in range(3)]
    assert form_coalitions(Game(n, lambda members: members @ np.linspace(0.1, 1, n))) == [(i,) for i in range(n)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Game.from_table([0, 1, 2]), "2ⁿ values"),
        (lambda: Game.from_table([1, 1]), "empty coalition"),
        (lambda: Game.from_function(0, len), "at least 1"),
        (lambda: shapley(Game.from_table([0, 1, np.nan, 2])), r"finite.*\(1,\)"),
        (lambda: shapley(Game.from_function(21, len)), "at most 20"),
        (lambda: in_core(Game.from_function(3, len), [1, 2]), "3 finite numbers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
