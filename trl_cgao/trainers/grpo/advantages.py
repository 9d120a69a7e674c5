"""GRPO's advantages from several stakeholders' rewards, as pure functions."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...rewards.reference import without_offsets

# TRL adds this to a standard deviation before dividing by it.
_EPSILON = 1e-4


@dataclass(frozen=True)
class Rollout:
    """R replies from all processes, in runs of `group_size` to one prompt, scored for n stakeholders.

    Attributes:
        batch: This process's part, as the padded tokens and masks that TRL's loss takes.
        rewards: (R, n) with costs negated, and NaN for no opinion.
        baselines: (R, n) the reference policy's mean reward on each reply's prompt, or on all if that is unknown.
        reference_centres: (n,) its mean rewards over all prompts.
        units: (n,) what each reward is divided by, so that the rewards' own scales do not count.
        weights: (n,) the stakeholders' weights for this rollout.
        group_size: The number of replies to each prompt.
    """

    batch: dict[str, Tensor]
    rewards: np.ndarray
    baselines: np.ndarray
    reference_centres: np.ndarray
    units: np.ndarray
    weights: np.ndarray
    group_size: int


def group_advantages(rollout: Rollout, units: np.ndarray, aggregation: str, scale_rewards: str) -> np.ndarray:
    """(R,) TRL's advantages, from the weighted rewards in `units`. A missing reward neither wins nor loses.

    Args:
        aggregation: TRL's `multi_objective_aggregation`.
        scale_rewards: TRL's option of that name: `group`, `batch` or `none`.
    """
    shape = -1, rollout.group_size, len(units)
    is_unscored = np.isnan(rollout.rewards).all(axis=1).reshape(shape[:2])
    if aggregation == "normalize_then_sum":
        rewards = np.ma.masked_invalid(without_offsets(rollout.rewards, rollout.group_size) / units).reshape(shape)
        totals = np.ma.masked_where(is_unscored, _standardize(rewards, axis=1).filled(0) @ rollout.weights)
        return _standardize(totals, axis=None).filled(0).ravel()
    rewards = np.ma.masked_invalid(rollout.rewards).reshape(shape)
    neutral = rewards.mean(axis=1, keepdims=True).filled(rollout.reference_centres)
    filled = np.where(rewards.mask, neutral, rewards.data).reshape(rollout.rewards.shape)
    # Only the scale of `batch` compares one group with another.
    filled = without_offsets(filled, len(filled) if scale_rewards == "batch" else rollout.group_size)
    totals = np.ma.masked_where(is_unscored, (filled / units).reshape(shape) @ rollout.weights)
    advantages = totals - totals.mean(axis=1, keepdims=True)
    if scale_rewards != "none":
        advantages /= _deviation(totals, axis=1 if scale_rewards == "group" else None) + _EPSILON
    return advantages.filled(0).ravel()


def pooled_spreads(rewards: np.ndarray, group_size: int, aggregation: str) -> np.ndarray:
    """(n,) how much each of the `rewards` (R, n) moves stock TRL's advantages, before its weight."""
    # Lone replies, which only PPO has, are compared across the rollout.
    size = group_size if group_size > 1 else len(rewards)
    if aggregation == "normalize_then_sum":
        return 1.0 * np.nan_to_num(without_offsets(rewards, size)).any(axis=0)
    # In a sum, TRL counts a missing reward as 0.
    grouped = without_offsets(np.nan_to_num(rewards), size).reshape(-1, size, rewards.shape[1])
    return np.sqrt(grouped.var(axis=1).mean(axis=0))


def _standardize(values: np.ma.MaskedArray, axis: int | None) -> np.ma.MaskedArray:
    return (values - values.mean(axis=axis, keepdims=True)) / (_deviation(values, axis) + _EPSILON)


def _deviation(values: np.ma.MaskedArray, axis: int | None) -> np.ndarray:
    """The sample standard deviation, and 0 where there is only one value."""
    squares = ((values - values.mean(axis=axis, keepdims=True)) ** 2).filled(0).sum(axis=axis, keepdims=True)
    return np.sqrt(squares / np.maximum(values.count(axis=axis, keepdims=True) - 1, 1))
