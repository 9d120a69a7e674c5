"""All rivals on one draw of a setting that is cheap to train in."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from learners import Weighting
from methods import GRIDS, TRIALS, altered, negotiator

from trl_cgao.records import Record


class Contest:
    """A subclass says how to train, and what the result is worth.

    Attributes:
        sizes: (n,) the weights that pooling amounts to.
        sound: (n,) who has anything to gain, and so a share.
    """

    learner: str
    width: int
    sizes: np.ndarray
    sound: np.ndarray

    def train(self, weighting: Weighting) -> np.ndarray:
        """The parameters, whose weighted mean over runs is their soup."""
        raise NotImplementedError

    def measure(self, trained: np.ndarray, split: str) -> Record:
        """`gains` at equal steps, `matched` gains at equal KL, and any other metrics.

        Gains are (n,), or (1 + resamples, n) with those under resampled prompts.
        """
        raise NotImplementedError

    def shares(self, trained: np.ndarray) -> np.ndarray:
        """Those of the `sound`, at equal KL and on validation data: what tuning looks at."""
        raise NotImplementedError

    @cached_property
    def alone(self) -> list[np.ndarray]:
        return [self.train(weights) for weights in np.eye(len(self.sizes))]

    def negotiate(self, variant: str = "", **options: Any) -> np.ndarray:
        with altered(variant):
            return self.train(negotiator(self.learner, len(self.sizes), self.width, **options))

    def rivals(self, tuned: dict[str, dict]) -> dict[str, Record]:
        """The test figures of each, with the options from `tune`."""
        uniform = np.full(len(self.sizes), 1 / len(self.sizes))
        trained = {
            "pooled": self.train(self.sizes / self.sizes.sum()),
            "uniform": self.train(uniform),
            "sweep": self.search(self.train, uniform, TRIALS),
            "soup": self.search(lambda weights: np.tensordot(weights, self.alone, 1), uniform, TRIALS),
            **{name: self.negotiate(**options) for name, options in tuned.items()},
            "cgao": self.negotiate(),
        }
        return {name: self.measure(result, "test") for name, result in trained.items()} | {"alone": self.attainable()}

    def attainable(self, split: str = "test") -> Record:
        return own_gains([self.measure(trained, split) for trained in self.alone])

    def search(self, train: Callable[[np.ndarray], np.ndarray], weights: np.ndarray, trials: int) -> np.ndarray:
        """The fairest of several runs with fixed weights. After each, whoever fared worse gets more."""
        runs, step = [], 0.5
        for _ in range(trials):
            shares = self.shares(trained := train(weights))
            step *= 0.6 if runs and shares.min() < runs[-1][0] else 1.1
            runs.append((shares.min(), trained))
            factors = np.full(len(weights), 0.3)
            factors[self.sound] = np.exp(-step * (shares - np.average(shares, weights=weights[self.sound])))
            weights = weights * factors / (weights @ factors)
        return max(runs, key=lambda run: run[0])[1]


def own_gains(alone: list[Record]) -> Record:
    """What each stakeholder gains in the run that is for it alone."""
    return {
        kind: np.stack([np.asarray(run[kind])[..., i] for i, run in enumerate(alone)], axis=-1)
        for kind in ("gains", "matched")
    }


def tune(contests: list[Contest]) -> dict[str, dict]:
    """For each rival with a grid, the options under which its worst share is highest."""

    def worst_share(options: dict) -> float:
        return sum(contest.shares(contest.negotiate(**options)).min() for contest in contests)

    return {name: max(grid, key=worst_share) for name, grid in GRIDS.items()}
