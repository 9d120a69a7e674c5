"""Cooperative games with transferable utility, on NumPy arrays."""

from .banzhaf import banzhaf, estimate_banzhaf
from .coalitions import form_coalitions
from .core import LeastCore, Objection, in_core, least_core, sampled_objection, strongest_objection
from .estimate import Estimate
from .game import MAX_EXACT_PLAYERS, Game
from .shapley import estimate_shapley, shapley

__all__ = [
    "MAX_EXACT_PLAYERS",
    "Estimate",
    "Game",
    "LeastCore",
    "Objection",
    "banzhaf",
    "estimate_banzhaf",
    "estimate_shapley",
    "form_coalitions",
    "in_core",
    "least_core",
    "sampled_objection",
    "shapley",
    "strongest_objection",
]
