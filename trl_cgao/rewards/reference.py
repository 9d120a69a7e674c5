"""The reference policy's rewards, against which gains are measured. Rewards are (replies, n), NaN for no opinion."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

# No reply's gain lies further than this from the median gain, nor a rollout's median this far beyond the earlier ones'.
_MOST_DEVIATIONS = 10
# This many show how much prompts differ.
_ENOUGH_PROMPTS = 256


class ReferenceRewards:
    """Each stakeholder's mean reward on each sampled prompt and on all, and its standard deviation within prompts."""

    def __init__(self, n: int) -> None:
        # For each prompt: replies drawn; and each stakeholder's scores, their mean and their squared deviations.
        self._prompts: dict[int, np.ndarray] = {}
        # Over all prompts: scores, their sum, degrees of freedom and squared deviations.
        self._totals = np.zeros((4, n))
        self._fallback_scales = np.zeros(n)

    @property
    def prompts(self) -> int:
        return len(self._prompts)

    @property
    def counts(self) -> np.ndarray:
        return self._totals[0]

    @property
    def has_scale(self) -> np.ndarray:
        return (self._totals[3] > 0) | (self._fallback_scales > 0)

    @property
    def centres(self) -> np.ndarray:
        return self._totals[1] / np.maximum(self._totals[0], 1)

    @property
    def known_centres(self) -> np.ndarray:
        """The `centres`, with NaN in place of 0 where there is no score."""
        return np.where(self.counts > 0, self.centres, np.nan)

    @property
    def scales(self) -> np.ndarray:
        """The standard deviations. Where the reference never varied, the first spread that the policy showed."""
        own = np.sqrt(self._totals[3] / np.maximum(self._totals[2], 1))
        return np.where(own > 0, own, np.where(self._fallback_scales > 0, self._fallback_scales, 1.0))

    def replies_to(self, key: int) -> int:
        return int(self._prompts[key][0, 0]) if key in self._prompts else 0

    def clear(self) -> None:
        self._prompts.clear()
        self._totals[:], self._fallback_scales[:] = 0, 0

    def forget(self, which: np.ndarray) -> None:
        """Drop the scores of the stakeholders for whom `which` (n,) is true."""
        for own in self._prompts.values() if self.counts[which].any() else ():
            own[1:, which] = 0
        self._totals[:, which] = 0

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

    def means(self, keys: Sequence[int], fewest_scores: int = 1) -> np.ndarray:
        """The mean reward on each prompt, or NaN where it has too few scores."""
        unknown = np.zeros_like(self._totals)
        _, counts, means, _ = np.stack([self._prompts.get(key, unknown) for key in keys], axis=1)
        return np.where(counts >= fewest_scores, means, np.nan)

    def baselines(self, keys: Sequence[int]) -> np.ndarray:
        """The mean reward on each prompt where it is known, which removes that prompt's luck. Else that on all."""
        means = self.means(keys, fewest_scores=2)
        return np.where(np.isnan(means), self.known_centres, means)

    def units(self, keys: Sequence[int], rewards: np.ndarray, gains_so_far: np.ndarray | None = None) -> np.ndarray:
        """The `scales`, widened for these `rewards` where they show a tail that the reference's replies did not.

        A nearly constant reward has a tiny scale, in which one failure would count for thousands of ordinary replies.

        Args:
            gains_so_far: (n,) for a rollout in training. Its prompts may be new, so they may differ as the reference's
                did. And all its replies can fail together, as on one hard prompt.
        """
        is_training = gains_so_far is not None
        differences = np.ma.masked_invalid(rewards - (self.baselines(keys) if is_training else self.means(keys)))
        median = np.ma.median(differences, axis=0)
        widest = np.abs(differences - median).max(axis=0).filled(0) / _MOST_DEVIATIONS
        if gains_so_far is None:
            return np.maximum(self.scales, widest)
        widest = np.maximum(widest, np.abs(median).filled(0) / (np.abs(gains_so_far) + _MOST_DEVIATIONS))
        return self.scales * np.maximum(1, widest / np.hypot(self.scales, self._spread_between_prompts()))

    def find_missing_scales(self, keys: Sequence[int], rewards: np.ndarray) -> None:
        """Learn from the policy's `rewards` a unit for those stakeholders whom the reference has given none."""
        baselines = self.baselines(keys)
        around = np.ma.masked_invalid(rewards - np.where(np.isnan(baselines), _mean(rewards, axis=0), baselines))
        spread = np.sqrt((around**2).mean(axis=0).filled(0))
        # The mean of equal numbers can differ from them by rounding.
        spread *= spread > 1e-12 * np.abs(self.centres)
        self._fallback_scales = np.where(self._fallback_scales > 0, self._fallback_scales, spread)

    def _spread_between_prompts(self) -> np.ndarray:
        if not self._prompts:
            return np.zeros_like(self.counts)
        return np.ma.masked_invalid(self.means(list(islice(self._prompts, _ENOUGH_PROMPTS)))).std(axis=0).filled(0)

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
