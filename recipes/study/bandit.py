"""The simulation: a policy that picks one of a few replies to each prompt, so that gains and KL are exact."""

from functools import cached_property

import numpy as np
from learners import Adam, Weighting, dpo, grpo
from scipy.optimize import brentq
from scipy.special import ndtr, rel_entr, softmax
from tastes import FEATURES, Tastes

KL_BUDGET = 0.3
_STEPS = 120
_PROMPTS, _REPLIES, _GROUP = 256, 16, 8
_BETA = 0.25
_MEASURED_PAIRS = 20_000


class Bandit:
    """A log-linear policy in one draw of a setting. Its reference is uniform, and all runs share random numbers.

    Args:
        learner: `DPO` or `GRPO`.
        batch: A step has this many replies in GRPO, and a quarter as many pairs for each stakeholder in DPO.
    """

    def __init__(self, setting: str, learner: str, batch: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.tastes, self.learner, self.batch, self.seed = Tastes(setting, rng), learner, batch, seed
        self._features = rng.normal(size=(_PROMPTS, _REPLIES, FEATURES))
        self._pairs = self._differences(_MEASURED_PAIRS, rng)
        self._votes = 2 * ndtr(self._pairs @ self.tastes.directions.T / (2**0.5 * self.tastes.noise + 1e-9)) - 1

    def train(self, weighting: Weighting) -> np.ndarray:
        """The trained parameters."""
        if self.learner == "DPO":
            return dpo(self._batches, self.tastes.sizes, weighting, Adam(0.02, _STEPS))
        rng, adam = np.random.default_rng([self.seed, 1]), Adam(0.006, _STEPS)
        return grpo(self._features, self.tastes.rewards, weighting, adam, rng, _STEPS, self.batch // _GROUP, _GROUP)

    def gains(self, parameters: np.ndarray) -> np.ndarray:
        """They are expectations, so no test split is needed."""
        if self.learner == "DPO":
            return np.tanh(_BETA * self._pairs @ parameters / 2) @ self._votes / _MEASURED_PAIRS
        change = self._policy(parameters) - 1 / _REPLIES
        return self.tastes.directions @ np.tensordot(change, self._features) / _PROMPTS

    def kl(self, parameters: np.ndarray) -> float:
        return rel_entr(self._policy(parameters), 1 / _REPLIES).sum() / _PROMPTS

    def at_budget(self, parameters: np.ndarray) -> np.ndarray:
        """The same change to the policy, scaled so that its KL is `KL_BUDGET`."""
        return parameters * brentq(lambda scale: self.kl(scale * parameters) - KL_BUDGET, 0, 1000, rtol=1e-4)

    def _policy(self, parameters: np.ndarray) -> np.ndarray:
        return softmax(self._features @ parameters, axis=1)

    @cached_property
    def _batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng([self.seed, 1])
        drawn = (self._differences(self.batch // 4 * self.tastes.n, rng) for _ in range(_STEPS))
        return [(_BETA * differences, self.tastes.labels(differences, rng)) for differences in drawn]

    def _differences(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The features of one reply less those of another to the same prompt, for `size` pairs."""
        prompts, first = rng.integers(_PROMPTS, size=size), rng.integers(_REPLIES, size=size)
        second = (first + rng.integers(1, _REPLIES, size)) % _REPLIES
        return self._features[prompts, first] - self._features[prompts, second]
