"""The KL to the reference, where sampling options change the distribution that replies are drawn from.

Under `min_new_tokens`, `top_k` and the like, replies do not come from the model's own distribution. The log-ratio of
the two models is then no estimate of a KL, and the policy can drive it below 0: for instance by wanting an EOS that it
is not allowed. So both models get the sampler's change to the logits, and are compared as samplers.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper

from ...compat.grpo import Batch, logits_processors
from ...forward import base_of, is_seq2seq, reply_logits

if TYPE_CHECKING:
    from .trainer import CGAOPPOTrainer

# Logits over the whole vocabulary are held for this many tokens at a time.
_TOKENS_WITH_LOGITS = 1024


@torch.no_grad()
def log_probs_as_sampled(trainer: CGAOPPOTrainer, batch: Batch) -> tuple[Tensor, Tensor]:
    """(B, T) each token's log-probability under the policy's sampler, and under the reference's."""
    model, config, has_encoder = trainer.model, trainer.sampler.generation_config, is_seq2seq(trainer.model)
    prompts, in_prompt = batch["prompt_ids"], batch["prompt_mask"].bool()
    replies, in_reply = batch["completion_ids"], batch["completion_mask"].bool()
    steps = logits_processors(base_of(model), config, 1 if has_encoder else prompts.size(1))
    # vLLM's `sampling_mask` has made the log-probabilities those of its sampler already.
    if "sampling_mask" in batch or all(isinstance(step, TemperatureLogitsWarper) for step in steps):
        reference, as_reference = trainer.as_reference()
        with as_reference:
            return batch["old_per_token_logps"], trainer.completion_log_probs(reference, batch)

    # What a repetition penalty counts: a decoder's start, or the prompt with its first token as its padding.
    if has_encoder:
        history = torch.full_like(prompts[:, :1], model.generation_config.decoder_start_token_id)
    else:
        history = prompts.where(in_prompt, prompts.gather(1, in_prompt.long().argmax(dim=1, keepdim=True)))
    sequences, parts = torch.cat([history, replies], dim=1), []
    for rows in torch.arange(len(replies)).split(max(1, _TOKENS_WITH_LOGITS // replies.size(1))):
        part = prompts[rows], in_prompt[rows], replies[rows], in_reply[rows]
        reference, as_reference = trainer.as_reference()
        with trainer.accelerator.autocast():
            logits = reply_logits(model, *part, packs=trainer.uses_fast_forward)
            with as_reference:
                reference_logits = reply_logits(reference, *part, packs=trainer.uses_fast_forward)
        parts.append(sampler_log_probs(logits, reference_logits, sequences[rows], steps, config.temperature))
    own, of_reference = torch.cat(parts, dim=1).where(in_reply, 0)
    return own, of_reference


def sampler_log_probs(
    logits: Tensor, reference_logits: Tensor, sequences: Tensor, steps: LogitsProcessorList, temperature: float
) -> Tensor:
    """(2, B, T) each token's log-probability under the policy's sampler, and under the reference's.

    Args:
        logits: (B, T, vocabulary) the policy's, for each token of the replies.
        sequences: (B, · + T) the prompts and replies as the sampler saw them.
        steps: What the sampler does to the logits, which includes the `temperature`.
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
