import numpy as np

from .base import Standing, Weighting


class Fixed(Weighting):
    """The entitlements, whatever happens. A stakeholder's number of rows and its reward's scale still do not count."""

    needs_gains = False

    def weights(self, standing: Standing) -> np.ndarray:
        return standing.entitlements
