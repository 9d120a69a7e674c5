"""From measured gains and agreement to the weights of one update, on NumPy arrays."""

from .evidence import sum_clues
from .negotiate import Outcome, negotiate
from .negotiator import GradientNegotiator, Measurement, Negotiator, RewardNegotiator
from .options import NegotiationOptions
from .step_game import StepGame
from .welfare import nash_welfare

__all__ = [
    "GradientNegotiator",
    "Measurement",
    "NegotiationOptions",
    "Negotiator",
    "Outcome",
    "RewardNegotiator",
    "StepGame",
    "nash_welfare",
    "negotiate",
    "sum_clues",
]
