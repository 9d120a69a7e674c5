"""All rivals on one draw of a simulated setting."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from bandit import Bandit
from methods import GRIDS, TRIALS, altered, negotiator
from tastes import FEATURES

from trl_cgao.negotiation.powers import bargaining_powers

_TRIALS_IN_HINDSIGHT = 20


class Contest:
    """Trains one `Bandit` in every way. A result is the normalised gains of those who have anything to gain."""

    def __init__(self, setting: str, learner: str, batch: int, seed: int) -> None:
        self._bandit = Bandit(setting, learner, batch, seed)
        self._tastes = self._bandit.tastes

    def negotiated(self, variant: str = "", **options: Any) -> np.ndarray:
        with altered(variant):
            weighting = negotiator(self._bandit.learner, self._tastes.n, FEATURES, **options)
            return self._normalised_gains(self._bandit.train(weighting))

    def rivals(self, tuned: dict[str, dict]) -> dict[str, np.ndarray]:
        """The result of each, with the options from `tune`."""
        train, sizes, uniform = self._bandit.train, self._tastes.sizes, np.full(self._tastes.n, 1 / self._tastes.n)
        sweep = self._search(train, uniform, TRIALS)
        return {
            "pooled": self._normalised_gains(train(sizes / sizes.sum())),
            "uniform": self._normalised_gains(train(uniform)),
            "sweep": sweep,
            "soup": self._search(lambda weights: np.tensordot(weights, self._alone, 1), uniform, TRIALS),
            **{name: self.negotiated(**options) for name, options in tuned.items()},
            "cgao": self.negotiated(),
            "hindsight": max(self._search(train, self._noiseless_optimum(), _TRIALS_IN_HINDSIGHT), sweep, key=min),
        }

    def _normalised_gains(self, trained: np.ndarray) -> np.ndarray:
        sound = self._tastes.sound
        return self._bandit.gains(self._bandit.at_budget(trained))[sound] / self._gains_alone[sound]

    @cached_property
    def _alone(self) -> list[np.ndarray]:
        return [self._bandit.train(weights) for weights in np.eye(self._tastes.n)]

    @cached_property
    def _gains_alone(self) -> np.ndarray:
        return np.diag([self._bandit.gains(self._bandit.at_budget(trained)) for trained in self._alone])

    def _noiseless_optimum(self) -> np.ndarray:
        directions, weights = self._tastes.directions[self._tastes.sound], np.zeros(self._tastes.n)
        # The agreement is scaled up so that the ridge in it, which is there for noise, hardly counts.
        powers = bargaining_powers(20 * directions @ directions.T, np.ones(len(directions)))
        weights[self._tastes.sound] = powers / np.linalg.norm(directions, axis=1) + 0.01 / len(directions)
        return weights / weights.sum()

    def _search(self, train: Callable[[np.ndarray], np.ndarray], weights: np.ndarray, trials: int) -> np.ndarray:
        """The fairest result of several runs with fixed weights. After each, whoever fared worse gets more."""
        results, step, sound = [], 0.5, self._tastes.sound
        for _ in range(trials):
            gains = self._normalised_gains(train(weights))
            step *= 0.6 if results and gains.min() < results[-1].min() else 1.1
            results.append(gains)
            factors = np.full(len(weights), 0.3)
            factors[sound] = np.exp(-step * (gains - np.average(gains, weights=weights[sound])))
            weights = weights * factors / (weights @ factors)
        return max(results, key=min)


def tune(contests: list[Contest]) -> dict[str, dict]:
    """For each rival with a grid, the options under which its worst normalised gain is highest."""

    def worst_gain(options: dict) -> float:
        return sum(contest.negotiated(**options).min() for contest in contests)

    return {name: max(grid, key=worst_gain) for name, grid in GRIDS.items()}
