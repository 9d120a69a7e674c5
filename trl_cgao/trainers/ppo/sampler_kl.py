"""The KL to the reference, where sampling options change the distribution that replies are drawn from.

Under `min_new_tokens`, `top_k` and the like, replies do not come from the model's own distribution. The log-ratio of
the two models is then no estimate of a KL, and the policy can drive it below 0: for instance by wanting an EOS that it
is not allowed. So both models get the sampler's change to the logits, and are compared as samplers.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from ...forward import base_of


def sampler_steps(model: Any, config: GenerationConfig, prompt_length: int) -> LogitsProcessorList:
    """All that `generate` does to the logits under `config`, after prompts padded to `prompt_length`."""
    model = base_of(model)
    config, _ = model._prepare_generation_config(copy.deepcopy(config))
    if config.max_new_tokens is not None:
        config.max_length = prompt_length + config.max_new_tokens
    model._prepare_special_tokens(config, kwargs_has_attention_mask=True, device=model.device)
    return model._get_logits_processor(
        config, prompt_length, logits_processor=LogitsProcessorList(), device=model.device
    )


def sampler_log_probs(
    logits: Tensor, reference_logits: Tensor, sequences: Tensor, steps: LogitsProcessorList, temperature: float
) -> Tensor:
    """(2, B, T) each token's log-probability under the policy's sampler, and under the reference's.

    Args:
        logits: (B, T, vocabulary) the policy's, for each token of the replies.
        sequences: (B, · + T) the prompts and replies as the sampler saw them.
        steps: The `sampler_steps`, which include the `temperature`.
    """
    # Made first, since small results between the large temporaries would keep their memory from being reused.
    log_probs = logits.new_empty(2, *logits.shape[:2], dtype=torch.float)
    start = sequences.size(1) - logits.size(1)
    for step in range(logits.size(1)):
        both = torch.stack([logits[:, step], reference_logits[:, step]]).float()
        token, sampled = sequences[:, start + step, None], steps(sequences[:, : start + step], both[0].clone())
        shift = sampled.sub_(both.div_(temperature)[0])
        # A token at the edge of the top k can round the other way here than it did when it was drawn.
        shift.scatter_(1, token, shift.gather(1, token).nan_to_num(neginf=0))
        log_probs[:, :, step] = both.add_(shift).log_softmax(dim=2).gather(2, token.expand(2, -1, -1))[..., 0]
    return log_probs
