"""Turning the one-score model that TRL builds into one with a score for each stakeholder."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from ...rewards.heads import head_layers, is_in_head

# The scales follow roughly the last 1,000 replies.
_SCALE_DECAY = 0.999


class ScoreScales:
    """The running mean and standard deviation of each head's scores, by which `RewardModel` standardises them.

    They are kept in the model's `config.cgao_heads`, so that the model in memory is always ready to score.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        # The decayed count, sum and sum of squares.
        self._moments = np.zeros((3, len(config.cgao_heads["names"])))

    def add(self, scores: np.ndarray) -> None:
        moments = [(scores**power).sum(axis=0) for power in range(3)]
        self.load_state_dict({"score_moments": _SCALE_DECAY ** len(scores) * self._moments + moments})

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"score_moments": self._moments}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._moments = state["score_moments"]
        _, means, squares = self._moments / np.maximum(self._moments[0], 1e-30)
        deviations = np.sqrt(np.maximum(squares - means**2, 0))
        scales = np.where(deviations > 0, deviations, 1.0)
        self._config.cgao_heads = self._config.cgao_heads | {"means": means.tolist(), "scales": scales.tolist()}


def accept_own_heads(config: Any, names: list[str]) -> None:
    """TRL refuses a model with several heads, but training one further is fine if they are for the same `names`."""
    labels = list(config.id2label.values())
    if len(labels) > 1 and labels not in (names, [f"LABEL_{index}" for index in range(len(names))]):
        raise ValueError(f"The model must have one output, or one for each of {names}: got {labels}.")
    config.num_labels = 1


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
def give_each_a_head(model: Any, n: int, fresh: bool, in_float32: bool) -> None:
    """Widen the output layer to `n` rows, in place, so that an optimizer made earlier still holds it.

    Args:
        fresh: Whether the layer is untrained. It then starts at 0, since a random one is noise to be unlearned.
        in_float32: Keep the whole head in float32, in which small updates do not vanish. This needs autocast.
    """
    for layer in output_layers(model):
        for parameter in layer.parameters():
            rows = parameter.data.expand(n, *parameter.shape[1:]).clone()
            parameter.data = rows.zero_() if fresh else rows
        layer.out_features = n
    for name, parameter in model.named_parameters():
        if in_float32 and parameter.requires_grad and is_in_head(name):
            parameter.data = parameter.data.float()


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
    changed.modules_to_save = [*(peft_config.modules_to_save or ()), "classification_head", "pooler", "pre_classifier"]
    return changed
