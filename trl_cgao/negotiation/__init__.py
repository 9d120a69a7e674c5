"""From the stakeholders' measured gains and agreement to their weights in the next update. It needs only NumPy."""

from .negotiate import Outcome, negotiate
from .weightings.base import Standing, Weighting

__all__ = ["Outcome", "Standing", "Weighting", "negotiate"]
