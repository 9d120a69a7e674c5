"""One copy in memory of the frozen weights that two models have in common."""

import torch
from torch import nn

from .models import base_of


def share_frozen_weights(model: nn.Module, owner: nn.Module) -> None:
    """Make `model` read each weight from `owner` that is frozen there, and equal, whatever adapters the two have."""
    owned = {_place(name): weight for name, weight in base_of(owner).named_parameters() if not weight.requires_grad}
    for name, weight in base_of(model).named_parameters():
        other = owned.get(_place(name))
        if other is None or (type(other), other.dtype, other.shape) != (type(weight), weight.dtype, weight.shape):
            continue
        if "lora_" not in name and torch.equal(weight.data.to(other.device), other.data):
            weight.data = other.data
            # bitsandbytes keeps a second reference to 8-bit weights.
            if getattr(weight, "CB", None) is not None:
                weight.CB = other.data


def _place(name: str) -> str:
    return name.replace(".base_layer", "")
