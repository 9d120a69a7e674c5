"""What keeps a run under DDP, FSDP2 or DeepSpeed equal to a run in one process."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import nn
from torch.distributed.fsdp import FSDPModule


def sum_over_processes(tensors: Any, accelerator: Accelerator) -> Any:
    """The sum of a tensor on the CPU, or of each in a mapping, over all processes."""
    if accelerator.num_processes == 1:
        return tensors
    return send_to_device(accelerator.reduce(send_to_device(tensors, accelerator.device), "sum"), "cpu")


def own_part(gathered: Any, accelerator: Accelerator) -> Any:
    """This process's rows of a list or an array that was gathered from all processes."""
    size = len(gathered) // accelerator.num_processes
    return gathered[accelerator.process_index * size :][:size]


def as_reference_pass(forward: Callable, model: nn.Module) -> Callable:
    """`forward`, as the reference's pass through a `model` that FSDP2 may have sharded.

    To be called before the adapter is switched off.
    """
    if not isinstance(model, FSDPModule):
        return forward
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]

    def reference_pass(**inputs: Any) -> Any:
        # PEFT freezes an adapter that is off. FSDP2 would take note, and no longer get its gradients right.
        for weight, is_trainable in trainable:
            weight.requires_grad_(is_trainable)
        # FSDP2 casts the weights instead, so the policy runs without autocast, and the two must round alike.
        with torch.autocast(inputs["labels"].device.type, enabled=False):
            return forward(**inputs)

    return reference_pass
