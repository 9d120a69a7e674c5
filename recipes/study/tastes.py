"""The cheap settings: stakeholders whose rewards are linear in a reply's features, plus noise."""

from collections.abc import Callable

import numpy as np

FEATURES = 24


def _two_opposed(_: np.random.Generator) -> np.ndarray:
    return np.array([[1, 0], [-0.6 * 0.7, 0.8 * 0.7]])


def _four_against_one(_: np.random.Generator) -> np.ndarray:
    common = np.array([0.9, 0.9, 0.9, 0.9, -0.55])
    return np.column_stack([common, np.diag(np.sqrt(1 - common**2))])


def _one_hard(_: np.random.Generator) -> np.ndarray:
    return np.array([[1, 0, 0], [0, 1, 0], [-0.1, -0.1, 0.37]])


def _one_random(_: np.random.Generator) -> np.ndarray:
    return np.array([[1, 0], [-0.3 * 0.8, 0.95 * 0.8], [0, 0]])


def _at_random(count: int, dimensions: int) -> Callable[[np.random.Generator], np.ndarray]:
    def draw(rng: np.random.Generator) -> np.ndarray:
        directions = rng.normal(size=(count, dimensions))
        return directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(0.6, 1, (count, 1))

    return draw


SETTINGS = {
    "two opposed": _two_opposed,
    "four against one": _four_against_one,
    "one hard": _one_hard,
    "one random": _one_random,
    "six": _at_random(6, 8),
    "twenty": _at_random(20, FEATURES),
}


class Tastes:
    """One draw of a setting.

    Attributes:
        directions: (n, `FEATURES`) a reward is its direction times a reply's features, plus noise up to variance 1.
        sizes: (n,) summing to 1: each one's part of the pairs, or the scale of its raw reward.
        sound: (n,) whose reward is not all noise.
    """

    def __init__(self, setting: str, rng: np.random.Generator) -> None:
        tastes = SETTINGS[setting](rng)
        self.n = len(tastes)
        self.directions = tastes @ np.linalg.qr(rng.normal(size=(FEATURES, tastes.shape[1])))[0].T
        self.noise = np.sqrt(np.maximum(1 - (tastes**2).sum(axis=1), 0))
        self.sound = tastes.any(axis=1)
        sizes = rng.lognormal(sigma=0.5, size=self.n)
        self.sizes = sizes / sizes.sum()

    def rewards(self, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(replies, n)"""
        return features @ self.directions.T + self.noise * rng.normal(size=(len(features), self.n))

    def labels(self, differences: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(pairs, n) from the differences of their features. Each pair has one label, and NaN for the others."""
        prefers_first = self.rewards(differences / np.sqrt(2), rng) > 0
        owners = rng.choice(self.n, (len(differences), 1), p=self.sizes)
        return np.where(owners == np.arange(self.n), prefers_first, np.nan)
