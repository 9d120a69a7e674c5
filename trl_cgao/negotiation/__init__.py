"""From measured gains and agreement to the weights of one update, on NumPy arrays."""

from .negotiate import Outcome, negotiate
from .negotiator import GradientNegotiator, Measurement, Negotiator, RewardNegotiator
from .options import NegotiationOptions
from .step_game import step_game

__all__ = [
    "GradientNegotiator",
    "Measurement",
    "NegotiationOptions",
    "Negotiator",
    "Outcome",
    "RewardNegotiator",
    "negotiate",
    "step_game",
]
