"""GPT-2 hands its blocks their mask by position, where activation checkpointing would lose an `AttentionMask`.

A checkpoint saves positional tensors, and may give back a copy, which has the numbers alone. Keywords stay as they are.
"""

from typing import Any

from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from .mask import AttentionMask

_AFTER_THE_STATES = ("cache", "attention_mask", "encoder_hidden_states")


def adapt_gpt2(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GPT2Block):
            module.register_forward_pre_hook(_pass_mask_by_keyword, with_kwargs=True)


def _pass_mask_by_keyword(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if not any(isinstance(argument, AttentionMask) for argument in args):
        return args, kwargs
    return args[:1], kwargs | dict(zip(_AFTER_THE_STATES, args[1:], strict=True))
