"""Models whose layers a `device_map` has split over several devices.

accelerate moves each layer's inputs to that layer. It also moves a model's output back to its inputs, but only from
the model's own `forward`, which our passes and TRL's go around.
"""

import copy
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import send_to_device

from ..compat.models import inputs_never_moved


def answer_on(model: Any, device: torch.device) -> None:
    """Make every call of `model` give its output on `device`, wherever its last layer is."""
    if _is_split(model):
        model.register_forward_hook(lambda _, __, output: send_to_device(output, device))


def frozen_copy(model: Any, device: torch.device) -> Any:
    """A copy that is never trained and has no patched `forward`. It is split as `model` is, or else on `device`."""
    duplicate = copy.deepcopy(model).requires_grad_(False).eval()
    # Methods that accelerate or TRL patched in, `to` among them, would still act on the original.
    remove_hook_from_module(duplicate, recurse=True)
    for module in duplicate.modules():
        vars(module).pop("forward", None)
    if _is_split(model):
        return dispatch_model(duplicate, model.hf_device_map, skip_keys=inputs_never_moved(model))
    return duplicate.to(device)


def _is_split(model: Any) -> bool:
    return len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1
