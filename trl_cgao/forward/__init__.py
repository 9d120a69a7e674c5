"""The forward pass that computes each prompt once, and the gradients measured during its backward pass."""

from .causal_lm import enable_packing, packing_obstacle
from .gradient_probe import SKETCH_WIDTH, GradientProbe
from .packing import Packing

__all__ = ["SKETCH_WIDTH", "GradientProbe", "Packing", "enable_packing", "packing_obstacle"]
