"""Cooperative games with transferable utility, on NumPy arrays."""

from .banzhaf import banzhaf as banzhaf
from .banzhaf import estimate_banzhaf as estimate_banzhaf
from .coalitions import form_coalitions as form_coalitions
from .core import LeastCore as LeastCore
from .core import Objection as Objection
from .core import in_core as in_core
from .core import least_core as least_core
from .core import sampled_objection as sampled_objection
from .core import strongest_objection as strongest_objection
from .estimate import Estimate as Estimate
from .game import MAX_EXACT_PLAYERS as MAX_EXACT_PLAYERS
from .game import Game as Game
from .shapley import estimate_shapley as estimate_shapley
from .shapley import shapley as shapley
