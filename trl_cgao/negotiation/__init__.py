"""From measured gains and agreement to the weights of one update, on NumPy arrays."""

from .negotiate import Outcome, negotiate
from .negotiator import Measurement, Negotiator
from .options import NegotiationOptions
from .step_game import step_game

__all__ = ["Measurement", "NegotiationOptions", "Negotiator", "Outcome", "negotiate", "step_game"]
