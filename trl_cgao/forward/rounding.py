"""Whether half precision is too coarse for a model, measured on the model itself.

A pass in float32 to compare with might not fit in memory. So the model runs twice, the second time with its embeddings
moved by about their own rounding error. That changes the exact result very little, and draws all later rounding afresh.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .models import base_of

# In nats a token. In bfloat16, SmolLM2 and GPT-Neo have under 0.1, GPT-2 up to 0.2, and Pythia over 1.
_MAX_LOG_PROB_NOISE = 0.3
# As a part of how much a classifier's last hidden states differ between tokens. Pythia has 0.2, and the others 0.04.
_MAX_STATE_NOISE = 0.1
_MAX_TOKENS = 64
_TEXT = (
    "The committee met on Tuesday to discuss the new library. Some members wanted longer opening hours, while others "
    "thought that the money would be better spent on books for children. In the end they agreed to ask the people who "
    "live nearby, and to decide in the spring."
)


def rounds_too_coarsely(model: Any, tokenizer: Any) -> bool:
    """Whether rounding would swamp what training changes, or a reward tells apart. Call it under any autocast."""
    if model.dtype == torch.float32 and not torch.is_autocast_enabled(model.device.type):
        return False
    base = base_of(model)
    return rounding_noise(model, tokenizer) > (_MAX_LOG_PROB_NOISE if base.can_generate() else _MAX_STATE_NOISE)


@torch.no_grad()
def rounding_noise(model: Any, tokenizer: Any) -> float:
    """The root mean square change in a language model's log-probabilities, or in a classifier's last hidden states."""
    base, was_training = base_of(model), model.training
    positions = getattr(base.config.get_text_config(), "max_position_embeddings", None) or _MAX_TOKENS
    # Some models keep two positions for padding.
    ids = torch.tensor([tokenizer.encode(_TEXT, verbose=False)[: min(_MAX_TOKENS, positions - 2)]], device=base.device)
    generator = torch.Generator().manual_seed(0)

    def perturb(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        return embedded * (1 + 2**-8 * torch.randn(embedded.shape, generator=generator)).to(embedded)

    model.eval()
    first, last_rounding = _outputs(base, ids)
    with ExitStack() as hooks:
        for module in base.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(perturb))
        second, _ = _outputs(base, ids)
    model.train(was_training)
    unit = 1 if base.can_generate() else first.var(dim=0).mean().sqrt()
    # The steps between large logits can be so wide that the perturbation moves few of them.
    return max(float((second - first).square().mean().sqrt() / unit), last_rounding)


def _outputs(model: Any, ids: Tensor) -> tuple[Tensor, float]:
    """The outputs to compare, and the error that comes from rounding the logits alone."""
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if not model.can_generate():
        return model.base_model(**inputs).last_hidden_state[0].float(), 0.0
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    log_probs = -nn.functional.cross_entropy(logits.float(), ids[0, 1:].to(logits.device), reduction="none")
    step = torch.finfo(logits.dtype).eps * 2 ** logits.amax(dim=1).float().abs().median().log2().floor()
    return log_probs, float(step) / 12**0.5
