"""From runs to means with standard errors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import sem

from trl_cgao.records import Record


class Figure(NamedTuple):
    value: float
    error: float

    def text(self, digits: int, sign: str = "") -> str:
        value = f"{round(self.value, digits) + 0.0:{sign}.{digits}f}".replace("-", "−")
        return f"{value} ± {self.error:.{digits}f}"


def over_seeds(values: ArrayLike) -> Figure:
    return Figure(float(np.mean(values)), float(sem(values)))


def gain_of(stakeholder: str, runs: list[Record], are_folds: bool) -> Figure:
    """Its error covers the choice of test prompts. Folds have their own prompts, and mere seeds share theirs."""
    gains, errors = (np.array([run[kind][stakeholder] for run in runs]) for kind in ("gain", "gain_error"))
    error = np.linalg.norm(errors) / len(runs) if are_folds else np.hypot(errors.mean(), sem(gains))
    return Figure(gains.mean(), error)
