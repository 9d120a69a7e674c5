"""The reference policy's rewards, against which gains are measured. Rewards are (replies, n), NaN for no opinion."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..negotiation.negotiator import Measurement
from ..negotiation.random_labels import sum_statistics

# The mean of this many replies is known to about a sixth of a standard deviation.
_ENOUGH_REPLIES = 32
# No reply's gain lies further than this from the median gain, nor a rollout's median this far beyond the earlier ones'.
_MOST_DEVIATIONS = 10


class ReferenceRewards:
    """Each stakeholder's mean reward on each prompt, and its standard deviation within prompts.

    One mean for all prompts would add the differences between prompts to every gain, as noise.
    """

    def __init__(self, n: int) -> None:
        # For each prompt: replies drawn; and each stakeholder's scores, their mean and their squared deviations.
        self._prompts: dict[int, np.ndarray] = {}
        # Over all prompts: scores, their sum, degrees of freedom and squared deviations.
        self._totals = np.zeros((4, n))
        self._fallback_scales = np.zeros(n)

    @property
    def samples(self) -> int:
        return int(self._totals[0].sum())

    @property
    def centres(self) -> np.ndarray:
        return self._totals[1] / np.maximum(self._totals[0], 1)

    @property
    def scales(self) -> np.ndarray:
        """The standard deviations. Where the reference never varied, the first spread that the policy showed."""
        own = np.sqrt(self._totals[3] / np.maximum(self._totals[2], 1))
        return np.where(own > 0, own, np.where(self._fallback_scales > 0, self._fallback_scales, 1.0))

    def needing_samples(self, keys: Iterable[int]) -> list[int]:
        """Those prompts whose mean rewards are not yet well known."""
        return [key for key in keys if key not in self._prompts or self._prompts[key][0, 0] < _ENOUGH_REPLIES]

    def add(self, keys: Sequence[int], rewards: np.ndarray) -> None:
        """Take in the reference's rewards, one reply for each key, by Welford's method."""
        for key, reward in zip(keys, rewards, strict=True):
            drawn, count, mean, squares = self._prompts.setdefault(key, np.zeros((4, len(reward))))
            scored = ~np.isnan(reward)
            step = np.where(scored, reward - mean, 0)
            growth = step**2 * count / (count + 1)
            self._totals += [scored, np.nan_to_num(reward), scored & (count > 0), growth]
            mean += step / (count + 1)
            squares += growth
            count += scored
            drawn += 1

    def means(self, keys: Sequence[int]) -> np.ndarray:
        _, counts, means, _ = np.stack([self._prompts[key] for key in keys], axis=1)
        return np.where(counts > 0, means, np.nan)

    def units(self, keys: Sequence[int], rewards: np.ndarray, gains_so_far: np.ndarray | None = None) -> np.ndarray:
        """The `scales`, widened for these `rewards` where they show a tail that the reference's replies did not.

        A nearly constant reward has a tiny scale, in which one failure would count for thousands of ordinary replies.

        Args:
            gains_so_far: (n,) for a rollout, in which all replies can fail together, as on one hard prompt.
        """
        differences = np.ma.masked_invalid(rewards - self.means(keys))
        median = np.ma.median(differences, axis=0)
        units = np.maximum(self.scales, np.abs(differences - median).max(axis=0).filled(0) / _MOST_DEVIATIONS)
        if gains_so_far is None:
            return units
        return np.maximum(units, np.abs(median).filled(0) / (np.abs(gains_so_far) + _MOST_DEVIATIONS))

    def find_missing_scales(self, keys: Sequence[int], rewards: np.ndarray) -> None:
        """Learn from the policy's `rewards` a unit for those stakeholders whom the reference has given none."""
        means = self.means(keys)
        around = np.ma.masked_invalid(rewards - np.where(np.isnan(means), _mean(rewards, axis=0), means))
        spread = np.sqrt((around**2).mean(axis=0).filled(0))
        self._fallback_scales = np.where(self._fallback_scales > 0, self._fallback_scales, spread)

    def measure(
        self,
        keys: Sequence[int],
        rewards: np.ndarray,
        group_size: int,
        earlier: np.ndarray,
        units: np.ndarray | None = None,
    ) -> Measurement:
        """The policy's gains, its advantages as directions, and the statistics that show a random reward.

        Args:
            keys: The prompt of each reply, in runs of `group_size`.
            earlier: (n,) how many of the policy's replies were measured before.
            units: (n,) by default the `units` of these rewards alone.
        """
        units = self.units(keys, rewards) if units is None else units
        gains = (rewards - self.means(keys)) / units
        if group_size == 1:
            # A lone reply has no group, so its baseline is the reference's mean plus the rollout's mean gain.
            grouped = without_offsets(gains, len(gains))[None]
        else:
            grouped = without_offsets(rewards, group_size).reshape(-1, group_size, gains.shape[1]) / units
        advantages = np.nan_to_num(grouped - _mean(grouped, axis=1)).reshape(gains.shape)
        counts = (~np.isnan(gains)).sum(axis=0)
        is_own = np.eye(len(counts), dtype=bool)
        sums = sum_statistics(np.where(is_own, gains[:, None], advantages[:, None] * advantages[..., None]))
        # Samples are not independent: a group's advantages sum to 0, and all gains have the reference's error.
        shared_variance = 1 / np.maximum(self._totals[0], 1)
        inflation = 1 + (2 * earlier + counts) * shared_variance
        sums[:, 1] *= np.where(is_own, inflation, 1 + 1 / max(1, grouped.shape[1] - 1))
        gain_sums = np.nansum(gains, axis=0), np.nansum(gains**2, axis=0)
        return Measurement(counts, *gain_sums, advantages.T, sums, inflation=inflation, shared_variance=shared_variance)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {
            "keys": np.array(list(self._prompts), dtype=np.int64),
            "prompts": np.array(list(self._prompts.values())).reshape(-1, *self._totals.shape),
            "totals": self._totals,
            "stand_in_scales": self._fallback_scales,
        }

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._prompts = dict(zip(state["keys"].tolist(), state["prompts"], strict=True))
        self._totals, self._fallback_scales = state["totals"], state["stand_in_scales"]


def without_offsets(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """Each reward less its highest in the group, which leaves exact zeros where a group's rewards are equal."""
    grouped = rewards.reshape(-1, group_size, rewards.shape[1])
    return (grouped - np.fmax.reduce(grouped, axis=1, keepdims=True)).reshape(rewards.shape)


def _mean(values: np.ndarray, axis: int) -> np.ndarray:
    """`np.nanmean` without its warning for a stakeholder that scored nothing."""
    return np.ma.masked_invalid(values).mean(axis=axis, keepdims=True).filled(np.nan)
