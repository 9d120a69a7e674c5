"""Cooperative games with transferable utility, on NumPy arrays."""

from .banzhaf import banzhaf
from .coalitions import form_coalitions
from .core import LeastCore, Objection, in_core, least_core, strongest_objection
from .game import MAX_EXACT_PLAYERS, Game
from .shapley import shapley

__all__ = [
    "MAX_EXACT_PLAYERS",
    "Game",
    "LeastCore",
    "Objection",
    "banzhaf",
    "form_coalitions",
    "in_core",
    "least_core",
    "shapley",
    "strongest_objection",
]
