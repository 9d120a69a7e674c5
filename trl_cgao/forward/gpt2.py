"""GPT-2 hands its blocks their mask by position, where activation checkpointing would lose an `AttentionMask`.

A checkpoint saves positional tensors, and may give back a copy, which has the numbers alone. Keywords stay as they are.
So the mask also travels as a keyword, which reaches a block's hook whether that runs in the checkpoint or before it.
"""

from inspect import signature
from typing import Any

from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2Model

from .mask import AttentionMask

_AFTER_THE_STATES = list(signature(GPT2Block.forward).parameters)[2:]


def adapt_gpt2(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GPT2Model):
            module.register_forward_pre_hook(_send_mask_as_keyword, with_kwargs=True)
        elif isinstance(module, GPT2Block):
            module.register_forward_pre_hook(_receive_mask, with_kwargs=True)


def _send_mask_as_keyword(backbone: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    mask = kwargs.get("attention_mask")
    return args, kwargs | {"packed_mask": mask} if isinstance(mask, AttentionMask) else kwargs


def _receive_mask(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    if "packed_mask" not in kwargs:
        return args, kwargs
    keywords = kwargs | dict(zip(_AFTER_THE_STATES, args[1:], strict=False))
    keywords["attention_mask"] = keywords.pop("packed_mask")
    return args[:1], keywords
