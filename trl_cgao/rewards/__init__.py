"""Rewards: models, classifiers and judges that score replies for a stakeholder."""

from .principle import Principle
from .reward_model import Classifier, RewardModel

__all__ = ["Classifier", "Principle", "RewardModel"]
