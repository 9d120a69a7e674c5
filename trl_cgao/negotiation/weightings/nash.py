import numpy as np

from ..objective import best_weights
from .base import Standing, Weighting

# So large that the objective's other terms stop mattering, which leaves Nash's equation Γc = w / c.
_FAIRNESS_WEIGHT = 1e12


class Nash(Weighting):
    """The Nash bargaining solution over the next step (Navon et al., 2022). It ignores the gains so far."""

    needs_agreement = True

    def weights(self, standing: Standing) -> np.ndarray:
        return best_weights(standing, np.zeros_like(standing.gains), _FAIRNESS_WEIGHT * standing.entitlements)
