"""Forward passes that compute each prompt once, and the gradients measured during the backward pass."""

from .gradient_probe import SKETCH_WIDTH, GradientProbe
from .loading import is_adapter, load_language_model
from .models import base_of, enable_packing, packing_obstacle, wrap_forward
from .packing import Packing, all_but_last, group_equal
from .replies import generate_replies, reply_log_probs
from .sampling import Sampling, sample_replies

__all__ = [
    "SKETCH_WIDTH",
    "GradientProbe",
    "Packing",
    "Sampling",
    "all_but_last",
    "base_of",
    "enable_packing",
    "generate_replies",
    "group_equal",
    "is_adapter",
    "load_language_model",
    "packing_obstacle",
    "reply_log_probs",
    "sample_replies",
    "wrap_forward",
]
