import numpy as np

from ..objective import best_weights
from .base import Standing, Weighting


class CGAO(Weighting):
    """The Shapley shares, moved towards whoever is behind by the paper's fairness and consensus losses."""

    needs_agreement = True

    def weights(self, standing: Standing) -> np.ndarray:
        # The two losses differ only in how much each stakeholder's log payoff counts.
        fairness = standing.options.fairness_weight * standing.entitlements
        consensus = standing.options.consensus_weight * standing.powers
        return best_weights(standing, standing.scaled_gains, fairness + consensus)
