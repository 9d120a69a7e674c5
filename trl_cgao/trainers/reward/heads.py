"""Turning the one-score model that TRL builds into one with a score for each stakeholder."""

import copy
from typing import Any

import torch
from torch import nn

from ...rewards.heads import head_layers, is_in_head


def output_layers(model: nn.Module) -> list[nn.Linear]:
    """The layer that gives the scores, and PEFT's trainable copy of it."""
    narrowest = min((layer.out_features for layer in head_layers(model)), default=0)
    layers = [layer for layer in head_layers(model) if layer.out_features == narrowest]
    if not any(layer.weight.requires_grad for layer in layers):
        raise ValueError(
            "The reward model's output layer is not trainable. Give LoRA `task_type='SEQ_CLS'`, and load an existing "
            "adapter with `is_trainable=True`."
        )
    return layers


@torch.no_grad()
def give_each_a_head(model: Any, names: list[str], fresh: bool, in_float32: bool) -> None:
    """Widen the output layer to one row for each name, in place, so that an optimizer made earlier still holds it.

    Args:
        fresh: Whether the layer is untrained. It then starts at 0, since a random one is noise to be unlearned.
        in_float32: Keep the whole head in float32, in which small updates do not vanish. This needs autocast.
    """
    for layer in output_layers(model):
        for parameter in layer.parameters():
            rows = parameter.data.expand(len(names), *parameter.shape[1:]).clone()
            parameter.data = rows.zero_() if fresh else rows
        layer.out_features = len(names)
    for name, parameter in model.named_parameters():
        if in_float32 and parameter.requires_grad and is_in_head(name):
            parameter.data = parameter.data.float()
    name_heads(model.config, names)


def name_heads(config: Any, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def with_own_pad_token(tokenizer: Any) -> Any:
    """A classifier reads the last token that is not padding, so with pad = EOS it cannot see whether a reply ended."""
    if tokenizer.pad_token_id != tokenizer.eos_token_id:
        return tokenizer
    # Once reloaded, a pad token is cut out of any text that spells it. Text never spells a token like "Ġword".
    added = tokenizer.added_tokens_decoder
    by_rarity = sorted(tokenizer.get_vocab().items(), key=lambda item: (item[0].isascii(), -item[1]))
    candidates = [tokenizer.unk_token_id, *(token for _, token in by_rarity if token not in added)]
    changed = copy.deepcopy(tokenizer)
    changed.pad_token_id = next(token for token in candidates if token not in (None, tokenizer.eos_token_id))
    return changed


def saving_new_layers(peft_config: Any) -> Any:
    """PEFT trains and saves `score` and `classifier`, and only if told the task. Some have more new layers too."""
    if peft_config is None or peft_config.task_type not in (None, "SEQ_CLS"):
        return peft_config
    if not hasattr(peft_config, "modules_to_save"):
        raise ValueError(f"{type(peft_config).__name__} cannot train a reward model's heads. Use LoRA.")
    changed = copy.copy(peft_config)
    changed.task_type = "SEQ_CLS"
    changed.modules_to_save = [*(peft_config.modules_to_save or ()), "classification_head", "pooler"]
    return changed
