"""Each stakeholder's gain and raw rewards on held-out prompts."""

import numpy as np

from ...intervals import mean_and_error
from ...rewards.reference import ReferenceRewards
from ..held_out import Metrics, gain_metrics
from .baselines import HeldOutBatch


def reward_metrics(batches: list[HeldOutBatch], reference: ReferenceRewards, signs: np.ndarray) -> list[Metrics]:
    """Every prompt counts alike. `signs` (n,) turn the rewards back into raw ones, and are −1 for a cost."""
    keys = np.concatenate([batch.keys for batch in batches])
    rewards = np.concatenate([batch.rewards for batch in batches])
    reference.find_missing_scales(keys.tolist(), rewards)
    prompts, counts = np.unique(keys, return_counts=True)
    by_prompt = np.split(rewards[keys.argsort(kind="stable")], counts.cumsum()[:-1])
    after = np.ma.stack([np.ma.masked_invalid(own).mean(axis=0) for own in by_prompt])
    before = np.ma.masked_invalid(reference.means(prompts.tolist()))
    gains = (after - before) / reference.units(keys.tolist(), rewards)
    columns = zip(gains.T, (signs * before).T, (signs * after).T, strict=True)
    return [_of_one_stakeholder(*(own.compressed() for own in column)) for column in columns]


def _of_one_stakeholder(gains: np.ndarray, before: np.ndarray, after: np.ndarray) -> Metrics:
    """From a value for each prompt that has one."""
    metrics = gain_metrics(gains, np.arange(len(gains))) if len(gains) else {}
    if len(before):
        metrics["reference_reward"] = float(before.mean())
    if len(after):
        metrics["reward"], metrics["reward_error"] = mean_and_error(after, np.arange(len(after)))
    return metrics
