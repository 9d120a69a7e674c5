"""The consensus of several rewards for one stakeholder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from .calling import call_rewards

_NEAR = 1.5


class Median:
    """A reward function: the median of some standardised rewards, which stays between those of any honest majority.

    Each member's zero is its mean on the first replies that it scores, which are the reference policy's. Its unit is
    the first spread that it shows around that. A score that is missing or infinite does not vote.
    """

    def __init__(self, name: str, members: Sequence[Callable]) -> None:
        self._name, self._members = name, members
        # Each member's zero and unit, NaN until known.
        self.calibration = np.full((2, len(members)), np.nan)

    def __call__(self, **batch: Any) -> list[float]:
        scores = call_rewards([self._name] * len(self._members), self._members, batch)
        if np.isnan(self.calibration).any():
            self._calibrate(np.ma.masked_invalid(gather_object(scores.tolist())))
        zeros, units = self.calibration
        standardised = np.ma.masked_invalid((scores - zeros) / np.nan_to_num(units, nan=1))
        votes = standardised.count(axis=1)
        # Among fewer votes a corrupted one could decide, so a majority of all members must then be near the median.
        medians = np.ma.median(standardised, axis=1)
        near = (np.abs(standardised - medians[:, None]) <= _NEAR).filled(False).sum(axis=1)
        return np.where((votes == len(zeros)) | (2 * near > len(zeros)), medians.filled(np.nan), np.nan).tolist()

    def _calibrate(self, scores: np.ma.MaskedArray) -> None:
        zeros, units = self.calibration
        # Subtracting one score first leaves exact zeros, not rounding error, where all are equal.
        lowest = scores.min(axis=0)
        np.copyto(zeros, (lowest + (scores - lowest).mean(axis=0)).filled(np.nan), where=np.isnan(zeros))
        spreads = np.sqrt(((scores - zeros) ** 2).mean(axis=0).filled(0))
        np.copyto(units, spreads, where=np.isnan(units) & (spreads > 0))
