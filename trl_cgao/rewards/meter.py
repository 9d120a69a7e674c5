"""What the negotiation learns from one rollout's rewards, which are (replies, n) with NaN for no opinion."""

from collections.abc import Sequence

import numpy as np

from ..negotiation.negotiator import Measurement, RawRewards
from ..negotiation.random_labels import sum_statistics
from ..negotiation.running_mean import State, ratio
from .reference import ReferenceRewards, without_offsets

# A baseline needs this many scores. If the reference gave fewer, the policy's first ones make up the number.
_FEWEST_BASELINE_SCORES = 16
# The part of the running spread of a reward that each rollout keeps.
_SPREAD_DECAY = 0.9


class RewardMeter:
    """Measures the policy's gains in training, against rewards that the reference got at the start.

    Attributes:
        reference: The reference's rewards, on some of the prompts.
    """

    def __init__(self, n: int) -> None:
        self.reference = ReferenceRewards(n)
        self._sums = {name: np.zeros(n) for name in ("scores", "freedom", "squares")}

    def complete_baselines(self, keys: Sequence[int], rewards: np.ndarray) -> None:
        """Give a baseline and a scale to the stakeholders who got none from the reference's replies."""
        wanted = np.where(self.reference.counts < _FEWEST_BASELINE_SCORES, rewards, np.nan)
        is_wanted = ~np.isnan(wanted).all(axis=1)
        self.reference.add(np.compress(is_wanted, keys).tolist(), wanted[is_wanted])
        self.reference.find_missing_scales(keys, rewards)

    def advantage_units(
        self, keys: Sequence[int], rewards: np.ndarray, group_size: int, gains_so_far: np.ndarray
    ) -> np.ndarray:
        """What each reward is divided by before it is weighted: its unit of gain, or its recent spread if larger.

        A rare reward varies far more once it is being learned, and would take over in the reference's unit. A
        saturated one varies less, and is left to fade.
        """
        freedom, squares = self._spread_sums(*self._deviations(keys, rewards, group_size))
        return np.maximum(self.reference.units(keys, rewards, gains_so_far), np.sqrt(ratio(squares, freedom)))

    def measure(
        self,
        keys: Sequence[int],
        rewards: np.ndarray,
        group_size: int,
        gains_so_far: np.ndarray,
        anchored: np.ndarray | None = None,
    ) -> Measurement:
        """Take in a rollout. Returns its gains, its advantages as directions, and the signs of a random reward.

        Args:
            keys: The prompt of each reply, in runs of `group_size`.
            gains_so_far: (n,) the running gains.
            anchored: The rewards as they were defined when their baselines were scored, if that has changed.
        """
        anchored = rewards if anchored is None else anchored
        units = self.reference.units(keys, anchored, gains_so_far)
        gains = (anchored - self.reference.baselines(keys)) / units
        counts = (~np.isnan(gains)).sum(axis=0)
        deviations, freedom = self._deviations(keys, rewards, group_size)
        advantages = deviations.filled(0).reshape(gains.shape) / self.advantage_units(
            keys, rewards, group_size, gains_so_far
        )

        # Replies to one prompt share its luck, and all gains share the error of the baseline.
        squares = (np.nan_to_num(gains - gains_so_far).reshape(-1, group_size, len(units)).sum(axis=1) ** 2).sum(axis=0)
        baseline_scores = np.maximum(self.reference.counts, 1)
        inflation = 1 + (2 * self._sums["scores"] + counts) / baseline_scores
        statistics = sum_statistics(advantages[:, None] * advantages[..., None])
        # A group's advantages sum to 0, so they are not independent either.
        statistics[:, 1] *= 1 + 1 / max(1, deviations.shape[1] - 1)
        np.fill_diagonal(statistics[:, 0], np.nansum(gains, axis=0))
        np.fill_diagonal(statistics[:, 1], inflation * squares)

        self._sums["scores"] = self._sums["scores"] + counts
        self._sums["freedom"], self._sums["squares"] = self._spread_sums(deviations, freedom)
        headroom = (deviations.max(axis=1) * deviations.count(axis=1)).sum(axis=0).filled(0) / units
        return Measurement(
            counts,
            np.nansum(gains, axis=0),
            inflation * squares,
            advantages.T,
            statistics,
            shared_variances=squares / baseline_scores,
            informative_counts=np.count_nonzero(advantages, axis=0),
            rewards=RawRewards((~np.isnan(rewards)).sum(axis=0), np.nansum(rewards, axis=0), headroom, units),
        )

    def state_dict(self) -> State:
        return self._sums

    def load_state_dict(self, state: State) -> None:
        self._sums = state

    def _deviations(
        self, keys: Sequence[int], rewards: np.ndarray, group_size: int
    ) -> tuple[np.ma.MaskedArray, np.ndarray]:
        """Each reward less its group's mean (groups, replies, n), and their degrees of freedom (n,)."""
        if group_size == 1:
            # Lone replies, which only PPO has, are compared across the rollout.
            rewards, group_size = rewards - self.reference.baselines(keys), len(rewards)
        grouped = np.ma.masked_invalid(without_offsets(rewards, group_size)).reshape(-1, group_size, rewards.shape[1])
        return grouped - grouped.mean(axis=1, keepdims=True), np.maximum(grouped.count(axis=1) - 1, 0).sum(axis=0)

    def _spread_sums(self, deviations: np.ma.MaskedArray, freedom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squares = (deviations.filled(0) ** 2).sum(axis=(0, 1))
        return _SPREAD_DECAY * self._sums["freedom"] + freedom, _SPREAD_DECAY * self._sums["squares"] + squares
