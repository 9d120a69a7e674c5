"""DPO and GRPO for a log-linear policy, in NumPy, with the trainers' own negotiators.

Each gives its last parameters. `weighting` is a negotiator, or fixed weights.
"""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.special import expit, softmax

from trl_cgao.negotiation.negotiator import Measurement, Negotiator
from trl_cgao.negotiation.random_labels import sum_statistics
from trl_cgao.rewards.meter import RewardMeter

Weighting = Negotiator | np.ndarray


class Adam:
    """With `steps`, the rate falls to 0 over that many, as it does by default in the trainers."""

    def __init__(self, rate: float, steps: float = np.inf) -> None:
        self._rate, self._last, self._steps, self._mean, self._square = rate, steps, 0, 0.0, 0.0

    def step(self, gradient: np.ndarray) -> np.ndarray:
        rate = self._rate * (1 - self._steps / self._last)
        self._steps += 1
        self._mean, self._square = 0.9 * self._mean + 0.1 * gradient, 0.999 * self._square + 0.001 * gradient**2
        spread = np.sqrt(self._square / (1 - 0.999**self._steps))
        return rate * self._mean / (1 - 0.9**self._steps) / (spread + 1e-12)


def dpo(
    batches: Iterable[tuple[np.ndarray, np.ndarray]], frequencies: np.ndarray, weighting: Weighting, adam: Adam
) -> np.ndarray:
    """One step for each batch.

    Args:
        batches: Of the margins' gradients (B, width), β included, and the labels (B, n), with NaN for no opinion.
        frequencies: (n,) the part of the pairs that each stakeholder labels.
    """
    parameters, preferred = np.zeros(1, np.float32), np.zeros((len(frequencies), 1), np.float32)
    for gradients, labels in batches:
        margins = (gradients @ np.broadcast_to(parameters, gradients.shape[1]))[:, None]
        ascents = np.nan_to_num(labels - expit(margins)).T @ gradients
        parameters = parameters + adam.step((_weights(weighting) / frequencies).astype(ascents.dtype) @ ascents)
        if isinstance(weighting, Negotiator):
            votes = np.nan_to_num(2 * labels - 1)
            gains, directions = votes * np.tanh(margins / 2), gradients / np.linalg.norm(gradients, axis=1)[:, None]
            predicted = votes * (directions @ np.broadcast_to(preferred, ascents.shape).T)
            preferred = preferred + votes.T @ directions
            statistics = sum_statistics(np.stack([gains, predicted], axis=2))
            counts, squares = (~np.isnan(labels)).sum(axis=0), (gains**2).sum(axis=0)
            weighting.update(Measurement(counts, gains.sum(axis=0), squares, ascents, statistics))
    return parameters


def grpo(
    features: np.ndarray,
    score: Callable[[np.ndarray, np.random.Generator], np.ndarray],
    weighting: Weighting,
    adam: Adam,
    rng: np.random.Generator,
    steps: int,
    prompts: int,
    group: int,
) -> np.ndarray:
    """Each step has `group` replies to some `prompts`.

    Args:
        features: (all prompts, replies, width). The reference policy is uniform.
        score: The rewards (replies, n) for some replies' features, with variance 1 under the reference.
    """
    parameters, (reference_rng,) = np.zeros(features.shape[2]), rng.spawn(1)
    meter = RewardMeter(len(_weights(weighting)))
    # As in the trainers, the baseline has a tenth as many replies as the run, to other draws of the prompts.
    keys = np.repeat(reference_rng.integers(len(features), size=steps * prompts // 10), group)
    drawn = features[keys, reference_rng.integers(features.shape[1], size=len(keys))]
    meter.reference.add(keys.tolist(), score(drawn, reference_rng))
    for _ in range(steps):
        keys = np.repeat(rng.choice(len(features), prompts, replace=False), group)
        policy = softmax(features[keys] @ parameters, axis=1)
        drawn = features[keys, (policy.cumsum(axis=1) > rng.random((len(keys), 1))).argmax(axis=1)]
        rewards = score(drawn, rng)
        mixed = (rewards @ _weights(weighting)).reshape(prompts, group)
        advantages = (mixed - mixed.mean(axis=1, keepdims=True)) / (mixed.std(axis=1, keepdims=True) + 1e-4)
        parameters = parameters + adam.step(advantages.ravel() @ drawn)
        if isinstance(weighting, Negotiator):
            weighting.update(meter.measure(keys.tolist(), rewards, group, weighting.gains))
    return parameters


def _weights(weighting: Weighting) -> np.ndarray:
    return weighting.weights if isinstance(weighting, Negotiator) else weighting
