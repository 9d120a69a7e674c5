import numpy as np
from scipy.special import softmax

from .base import Standing, Weighting

# A weight of exactly 0 could never grow again.
_LEAST_PART_OF_ENTITLEMENT = 1e-6


class WorstGroup(Weighting):
    """An exponentiated-gradient step towards whoever is furthest below a gain in proportion to its entitlement."""

    def weights(self, standing: Standing) -> np.ndarray:
        entitlements, gains = standing.entitlements, standing.scaled_gains
        proportional_gains = entitlements * (entitlements @ gains) / (entitlements @ entitlements)
        previous = np.maximum(standing.previous_weights, _LEAST_PART_OF_ENTITLEMENT * entitlements + 1e-300)
        logits = np.log(previous) - standing.options.worst_group_rate * (gains - proportional_gains)
        return softmax(np.where(entitlements > 0, logits, -np.inf))
