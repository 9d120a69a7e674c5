"""The consensus of several rewards for one stakeholder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from .calling import call_rewards

# In standard deviations: a score this close to the median agrees with it.
_NEAR = 1.5


class Median:
    """A reward function that gives the median of several standardised rewards, so that a faulty minority cannot decide.

    Each member is standardised with its mean on the first replies that it scores, and with the first
    non-zero standard deviation that it shows. A score that is missing or infinite does not count.
    """

    def __init__(self, name: str, members: Sequence[Callable]) -> None:
        self._name, self._members = name, members
        # Each member's mean and standard deviation, which are NaN until they are known.
        self.calibration = np.full((2, len(members)), np.nan)

    def __call__(self, **batch: Any) -> list[float]:
        scores = call_rewards([self._name] * len(self._members), self._members, batch)
        if np.isnan(self.calibration).any():
            self._calibrate(np.ma.masked_invalid(gather_object(scores.tolist())))
        means, scales = self.calibration
        standardised = np.ma.masked_invalid((scores - means) / np.nan_to_num(scales, nan=1))
        votes = standardised.count(axis=1)
        # With a score missing, a faulty one could decide. So a majority of all members must then be near the median.
        medians = np.ma.median(standardised, axis=1)
        near = (np.abs(standardised - medians[:, None]) <= _NEAR).filled(False).sum(axis=1)
        return np.where((votes == len(means)) | (2 * near > len(means)), medians.filled(np.nan), np.nan).tolist()

    def _calibrate(self, scores: np.ma.MaskedArray) -> None:
        means, scales = self.calibration
        # Subtracting one score first leaves exact zeros, not rounding error, where all are equal.
        lowest = scores.min(axis=0)
        np.copyto(means, (lowest + (scores - lowest).mean(axis=0)).filled(np.nan), where=np.isnan(means))
        spreads = np.sqrt(((scores - means) ** 2).mean(axis=0).filled(0))
        np.copyto(scales, spreads, where=np.isnan(scales) & (spreads > 0))
