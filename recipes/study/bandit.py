"""The simulation: a policy that picks one of a few replies to each prompt, so that gains and KL are exact."""

from functools import cached_property
from unittest.mock import patch

import numpy as np
from contest import Contest
from learners import Adam, Weighting, dpo, grpo
from scipy.optimize import brentq
from scipy.special import log_softmax, ndtr, rel_entr, softmax
from tastes import FEATURES, Tastes

from trl_cgao.evaluation import bootstrap
from trl_cgao.evaluation.replies import reward_fairness
from trl_cgao.negotiation.powers import bargaining_powers
from trl_cgao.records import Record

KL_BUDGET = 0.3
_STEPS = 120
_PROMPTS, _REPLIES, _GROUP = 256, 16, 8
_BETA = 0.25
_MEASURED_PAIRS = 20_000
_TRIALS_IN_HINDSIGHT = 20
_PAPER_METRICS = ("alignment_score", "consensus_ratio", "conflict_rate")


class Choices:
    """What a policy over listed replies gains. Its `logits` are (prompts, replies).

    Attributes:
        features: (prompts, replies, `FEATURES`)
        reference: The reference policy's logits.
    """

    tastes: Tastes
    features: np.ndarray
    reference: np.ndarray

    def logits(self, parameters: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def gains(self, parameters: np.ndarray) -> np.ndarray:
        change = softmax(self.logits(parameters), axis=1) - softmax(self.reference, axis=1)
        return self.tastes.directions @ np.tensordot(change, self.features) / len(change)

    def kl(self, parameters: np.ndarray) -> float:
        policy = softmax(self.logits(parameters), axis=1)
        return rel_entr(policy, softmax(self.reference, axis=1)).sum() / len(policy)

    def at_budget(self, parameters: np.ndarray) -> np.ndarray:
        """The same change to the policy, scaled so that its KL is `KL_BUDGET`."""
        return parameters * brentq(lambda scale: self.kl(scale * parameters) - KL_BUDGET, 0, 1000, rtol=1e-4)

    def measure(self, trained: np.ndarray, split: str = "test") -> Record:
        """Gains are expectations, so no split is needed."""
        matched = self.at_budget(trained)
        return {"gains": self.gains(trained), "matched": self.gains(matched)} | self._paper_metrics(matched)

    def _paper_metrics(self, parameters: np.ndarray) -> dict[str, float]:
        """As `evaluate` computes them, from 16 replies to each of 32 prompts, and without the rewards' noise."""
        rewards = self.features[:32] @ self.tastes.directions[self.tastes.sound].T
        noise = np.random.default_rng(0).gumbel(size=(len(rewards), 16, rewards.shape[1]))
        own, earlier = (
            np.take_along_axis(rewards, (log_softmax(logits[:32, None], axis=2) + noise).argmax(2)[..., None], axis=1)
            for logits in (self.logits(parameters), self.reference)
        )
        # The intervals come from seeds instead.
        with patch.object(bootstrap, "_RESAMPLES", 1):
            result = reward_fairness(own, earlier, dict.fromkeys(map(str, range(rewards.shape[2])), 1.0), [], 0)
        return {name: result["overall"][name]["value"] for name in _PAPER_METRICS}


class Bandit(Choices, Contest):
    """A log-linear policy in one draw of a setting. All runs on it share their random numbers.

    Args:
        learner: `DPO` or `GRPO`.
        batch: A step has this many replies in GRPO, and a quarter as many pairs for each stakeholder in DPO.
    """

    width = FEATURES

    def __init__(self, setting: str, learner: str, batch: int, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self.tastes, self.learner, self.batch, self.seed = Tastes(setting, rng), learner, batch, seed
        self.sizes, self.sound = self.tastes.sizes, self.tastes.sound
        self.features, self.reference = rng.normal(size=(_PROMPTS, _REPLIES, FEATURES)), np.zeros((_PROMPTS, _REPLIES))
        self._pairs = self._differences(_MEASURED_PAIRS, rng)
        self._votes = 2 * ndtr(self._pairs @ self.tastes.directions.T / (2**0.5 * self.tastes.noise + 1e-9)) - 1

    def train(self, weighting: Weighting) -> np.ndarray:
        if self.learner == "DPO":
            return dpo(self._batches, self.sizes, weighting, Adam(0.02, _STEPS))
        rng, adam = np.random.default_rng([self.seed, 1]), Adam(0.006, _STEPS)
        return grpo(self.features, self.tastes.rewards, weighting, adam, rng, _STEPS, self.batch // _GROUP, _GROUP)

    def logits(self, parameters: np.ndarray) -> np.ndarray:
        return self.features @ parameters

    def gains(self, parameters: np.ndarray) -> np.ndarray:
        if self.learner == "DPO":
            return np.tanh(_BETA * self._pairs @ parameters / 2) @ self._votes / _MEASURED_PAIRS
        return super().gains(parameters)

    def shares(self, trained: np.ndarray) -> np.ndarray:
        return (self.gains(self.at_budget(trained)) / self._attainable)[self.sound]

    def rivals(self, tuned: dict[str, dict]) -> dict[str, Record]:
        """With `hindsight`: the best fixed weights for this very run, sought around the optimum without noise."""
        directions, weights = self.tastes.directions[self.sound], np.zeros(self.tastes.n)
        # The agreement is scaled up so that the ridge in it, which is there for noise, hardly counts.
        powers = bargaining_powers(20 * directions @ directions.T, np.ones(len(directions)))
        weights[self.sound] = powers / np.linalg.norm(directions, axis=1) + 0.01 / len(directions)
        best = self.measure(self.search(self.train, weights / weights.sum(), _TRIALS_IN_HINDSIGHT))
        rivals = super().rivals(tuned)
        best = max(best, rivals["sweep"], key=lambda run: (run["matched"] / self._attainable)[self.sound].min())
        return rivals | {"hindsight": best, "sound": self.sound}

    @cached_property
    def _attainable(self) -> np.ndarray:
        return np.array([self.gains(self.at_budget(trained))[i] or 1 for i, trained in enumerate(self.alone)])

    @cached_property
    def _batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng([self.seed, 1])
        drawn = (self._differences(self.batch // 4 * self.tastes.n, rng) for _ in range(_STEPS))
        return [(_BETA * differences, self.tastes.labels(differences, rng)) for differences in drawn]

    def _differences(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The features of one reply less those of another to the same prompt, for `size` pairs."""
        prompts, first = rng.integers(_PROMPTS, size=size), rng.integers(_REPLIES, size=size)
        second = (first + rng.integers(1, _REPLIES, size)) % _REPLIES
        return self.features[prompts, first] - self.features[prompts, second]
