"""Forward passes that compute each prompt once, and the gradients measured during the backward pass."""

from .gradient_probe import SKETCH_WIDTH, GradientProbe
from .loading import check_language_model, is_adapter, load_language_model, load_tokenizer, task_of
from .models import (
    base_of,
    disable_attention_dropout,
    enable_packing,
    is_seq2seq,
    isolate_copies,
    keep_4bit_layout,
    packing_obstacle,
    with_label_states,
)
from .packing import Packing, all_but_last, group_equal
from .replies import generate_replies, reply_log_probs, reply_logits
from .rounding import rounds_too_coarsely
from .sampling import Sampling, sample_replies
from .sharing import share_frozen_weights
from .wrapping import wrap_forward

__all__ = [
    "SKETCH_WIDTH",
    "GradientProbe",
    "Packing",
    "Sampling",
    "all_but_last",
    "base_of",
    "check_language_model",
    "disable_attention_dropout",
    "enable_packing",
    "generate_replies",
    "group_equal",
    "is_adapter",
    "is_seq2seq",
    "isolate_copies",
    "keep_4bit_layout",
    "load_language_model",
    "load_tokenizer",
    "packing_obstacle",
    "reply_log_probs",
    "reply_logits",
    "rounds_too_coarsely",
    "sample_replies",
    "share_frozen_weights",
    "task_of",
    "with_label_states",
    "wrap_forward",
]
