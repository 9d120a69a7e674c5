"""Scoring and generating replies to lists of prompts, for any language model."""

from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad

from .models import base_of, with_label_states
from .packing import Packing, all_but_last, group_equal


def reply_log_probs(
    model: Any, prompts: list[list[int]], replies: list[list[int]], packs: bool, temperature: float = 1.0
) -> Tensor:
    """(replies,) each reply's log-probability. `packs` says whether `enable_packing` was called on `model`."""
    pairs = list(zip(prompts, replies, strict=True))
    ids = pad([torch.tensor(prompt + reply) for prompt, reply in pairs], -1).to(model.device)
    labels = pad([torch.tensor([-100] * len(prompt) + reply) for prompt, reply in pairs], -100).to(model.device)
    if packs:
        packing = Packing.from_padded(ids, all_but_last(ids >= 0), group_equal(prompts))
        return model(packing=packing, labels=labels, temperature=temperature).log_probs.sum(dim=1)
    inputs = ids[:, :-1]
    logits = model(input_ids=inputs.clamp(min=0), attention_mask=(inputs >= 0).long(), use_cache=False).logits
    # Prompt tuning puts virtual tokens before the real ones.
    rows = zip(logits[:, -inputs.size(1) :], labels[:, 1:], strict=True)
    return -torch.stack(
        [torch.nn.functional.cross_entropy(row.float() / temperature, own, reduction="sum") for row, own in rows]
    )


def reply_logits(
    model: Any, prompts: Tensor, in_prompt: Tensor, replies: Tensor, in_reply: Tensor, packs: bool
) -> Tensor:
    """(B, T, vocabulary) the logits of `replies` (B, T), padded on the right, after `prompts`, padded on the left."""
    ids, mask = torch.cat([prompts, replies], dim=1), torch.cat([in_prompt, in_reply], dim=1)
    if not packs:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        output = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1].long(), position_ids=positions[:, :-1])
        return output.logits[:, -replies.size(1) :].to(replies.device)
    labels = torch.cat([torch.full_like(prompts, -100), replies.where(in_reply, -100)], dim=1)
    packing = Packing.from_padded(ids, all_but_last(mask), group_equal(prompts.where(in_prompt, -1).tolist()))
    _, states = with_label_states(base_of(model), model, lambda own: own, packing=packing, labels=labels)
    head = model.get_output_embeddings()
    # On a strided input, torch would copy the output layer for each row.
    return head(states[:, -replies.size(1) :].contiguous().to(head.weight)).to(replies.device)


def generate_replies(model: Any, prompts: list[list[int]], config: Any) -> list[list[int]]:
    """One reply to each prompt, up to and including its EOS, from transformers' `generate` under `config`."""
    tensors = [torch.tensor(ids, device=model.device) for ids in prompts]
    mask = pad([torch.ones_like(ids) for ids in tensors], padding_side="left")
    was_training = model.training
    sequences = model.eval().generate(
        input_ids=pad(tensors, config.pad_token_id, "left"), attention_mask=mask, generation_config=config
    )
    model.train(was_training)
    replies = sequences[:, 1 if model.config.is_encoder_decoder else mask.size(1) :]
    ended = torch.isin(replies, torch.tensor(config.eos_token_id, device=replies.device)).long()
    return [reply[kept].tolist() for reply, kept in zip(replies, ended.cumsum(1) == ended, strict=True)]
