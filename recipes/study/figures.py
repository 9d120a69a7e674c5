"""From runs to shares, and from those to means with intervals.

A figure is an array (seeds, 1 + resamples, …): for each seed its value, and then any under resampled test prompts.
"""

from dataclasses import dataclass

import numpy as np

from trl_cgao.intervals import standard_errors_for
from trl_cgao.negotiation.welfare import nash_welfare
from trl_cgao.records import Record


@dataclass(frozen=True)
class Runs:
    """All methods in one setting.

    Attributes:
        same_task: Whether all seeds have the same stakeholders, whose gains alone are then averaged over the seeds.
    """

    seeds: list[Record]
    same_task: bool = False

    def metric(self, method: str, name: str) -> np.ndarray:
        return np.array([[seed[method][name]] for seed in self.seeds if method in seed])

    def gains(self, method: str, kind: str = "gains") -> np.ndarray:
        return np.array([np.atleast_2d(seed[method][kind]) for seed in self.seeds if method in seed])

    def shares(self, method: str, kind: str = "matched") -> np.ndarray:
        """At equal KL, or with `gains` at equal steps. Whoever gains nothing alone has none."""
        gains, alone = self.gains(method, kind), self.gains("alone", kind)[:, :1]
        alone = alone.mean(axis=0, keepdims=True) if self.same_task else alone
        has_share = alone[0, 0] > 0 if self.same_task else self.seeds[0]["sound"]
        return gains[..., has_share] / alone[..., has_share]

    def worst(self, method: str, kind: str = "matched") -> np.ndarray:
        """On one task, that of whoever is worst off over all seeds, since the lowest of noisy figures is too low."""
        shares = self.shares(method, kind)
        ranked = shares.mean(axis=0, keepdims=True) if self.same_task else shares
        return np.take_along_axis(shares, ranked.argmin(axis=2, keepdims=True), axis=2)[..., 0]

    def mean(self, method: str, kind: str = "matched") -> np.ndarray:
        return self.shares(method, kind).mean(axis=2)

    def welfare(self, method: str) -> np.ndarray:
        shares = self.shares(method)
        shares = shares.mean(axis=0, keepdims=True) if self.same_task else shares
        return np.apply_along_axis(nash_welfare, 2, shares, np.ones(shares.shape[2]))


def half_width(figure: np.ndarray) -> float:
    """Of the 95% interval: Student's over the seeds, and in quadrature the bootstrap's over the test prompts."""
    seeds = len(figure)
    over_seeds = standard_errors_for(seeds) * figure[:, 0].std(ddof=1) / seeds**0.5 if seeds > 1 else 0
    return float(np.hypot(over_seeds, 1.96 * figure[:, 1:].mean(axis=0).std() if figure.shape[1] > 1 else 0))


def value_of(figure: np.ndarray) -> float:
    return float(figure[:, 0].mean())


def cell(figure: np.ndarray, digits: int = 2, sign: str = "") -> str:
    value, width = round(value_of(figure), digits) + 0.0, half_width(figure)
    return f"{value:{sign}.{digits}f}".replace("-", "−") + (f" ± {width:.{digits}f}" if width else "")
