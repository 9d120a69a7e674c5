"""`only_if`: a reward that counts only on the replies that another reward scored above 0."""

from collections.abc import Sequence

import numpy as np

from ..stakeholder import Stakeholder


def check_conditions(stakeholders: Sequence[Stakeholder]) -> None:
    conditions = {stakeholder.name: stakeholder.only_if for stakeholder in stakeholders}
    for name, condition in conditions.items():
        if condition is not None and condition not in conditions:
            others = [other for other in conditions if other != name]
            raise ValueError(f"The `only_if` of {name!r} must be one of {others}, got {condition!r}.")
    for name, condition in conditions.items():
        for _ in conditions:
            if condition == name:
                raise ValueError(f"The `only_if` of {name!r} leads back to itself.")
            condition = condition and conditions[condition]


def apply_conditions(rewards: np.ndarray, stakeholders: Sequence[Stakeholder]) -> np.ndarray:
    """The raw `rewards` (replies, n), with no opinion (NaN) where a stakeholder's condition fails.

    A score of 0 would be wrong there: under a cost such as length, the failed replies would be the best.
    """
    names, rewards = [stakeholder.name for stakeholder in stakeholders], rewards.copy()
    links = [(index, names.index(own.only_if)) for index, own in enumerate(stakeholders) if own.only_if is not None]
    # A condition may have one of its own, and each round passes that on by one link.
    for index, condition in links * len(links):
        rewards[~(rewards[:, condition] > 0), index] = np.nan
    return rewards
