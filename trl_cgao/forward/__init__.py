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
