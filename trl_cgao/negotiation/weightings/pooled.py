import numpy as np

from .base import Standing, Weighting


class Pooled(Weighting):
    """No weighting at all: the trainers make stock TRL's update, on all rows or on the raw rewards.

    A stakeholder then counts by its number of rows or by its reward's scale. The trainers report that as its weight.
    """

    needs_gains = False

    def weights(self, standing: Standing) -> np.ndarray:
        return standing.previous_weights
