import numpy as np

from .base import Standing, Weighting


class CGAO(Weighting):
    """The Shapley shares, moved towards whoever is behind by the paper's fairness and consensus losses."""

    needs_agreement = True

    def weights(self, standing: Standing) -> np.ndarray:
        return standing.divide((standing.shares + standing.claims * standing.priorities)[standing.has_signal])
