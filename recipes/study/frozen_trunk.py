"""A model's lower layers, computed once for each pair. With LoRA only above them, no run could change their output."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_cgao.forward import Packing, base_of
from trl_cgao.forward.models import wrap_forward


def reuse_trunk(model: Any, layers: int, states: dict[str, Tensor]) -> None:
    """Make the packed passes of `model` keep the output of its first `layers` layers in `states`, and reuse it."""

    def forward(base: Any, earlier: Callable, packing: Packing, **arguments: Any) -> Any:
        groups = torch.stack([packing.tokens, packing.branches], dim=1).split(packing.group_sizes)
        keys = [hashlib.sha256(group.numpy().tobytes()).hexdigest() for group in groups]
        blocks, known = base.transformer.h, all(key in states for key in keys)

        def exchange(_: Any, inputs: tuple) -> tuple:
            if not known:
                states.update(zip(keys, (own.clone() for own in packing.by_group(inputs[0])), strict=True))
            return torch.cat([states[key] for key in keys])[None], *inputs[1:]

        base.transformer.h = blocks[layers:] if known else blocks
        try:
            with blocks[layers].register_forward_pre_hook(exchange):
                return earlier(packing=packing, **arguments)
        finally:
            base.transformer.h = blocks

    wrap_forward(base_of(model), "packing", forward)
