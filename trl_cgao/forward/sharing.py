"""One copy in memory of the frozen weights that two models have in common."""

from functools import partial
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from .models import base_of


def share_frozen_weights(model: nn.Module, owner: nn.Module) -> None:
    """Make `model` read each weight from `owner` that is frozen there, and equal, whatever adapters the two have."""
    owned = {_base_name(name): weight for name, weight in base_of(owner).named_parameters() if not weight.requires_grad}
    for name, weight in base_of(model).named_parameters():
        other = owned.get(_base_name(name))
        if other is None or (type(other), other.dtype, other.shape) != (type(weight), weight.dtype, weight.shape):
            continue
        # A model that is on a GPU already must stay on that one, even if `owner` is split over several.
        may_move = weight.is_cpu or weight.device == other.device
        if may_move and "lora_" not in name and torch.equal(weight.data.to(other.device), other.data):
            weight.data = other.data
            # bitsandbytes keeps a second reference to 8-bit weights.
            if getattr(weight, "CB", None) is not None:
                weight.CB = other.data
    for layer in owner.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.merge = partial(_merge_into_a_copy, layer)


def _merge_into_a_copy(layer: Any, *args: Any, **kwargs: Any) -> None:
    """PEFT merges an adapter into the weights in place, which would change the model that shares them."""
    for weight in layer.get_base_layer().parameters():
        weight.data = weight.data.clone()
    type(layer).merge(layer, *args, **kwargs)


def _base_name(name: str) -> str:
    """The name that a weight had before PEFT wrapped its layer."""
    return name.replace(".base_layer", "")
