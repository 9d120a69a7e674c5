"""What keeps a run under DDP, FSDP2 or DeepSpeed equal to a run in one process."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from .pairs.labels import LABELS

_NUMBERS_FOR_THE_LOSS = (LABELS, "margin", "ref_chosen_logps", "ref_rejected_logps")


class DistributedTrainer(Trainer):
    """A part of `StakeholderTrainer`."""

    model: Any
    model_wrapped: nn.Module

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        uses_ddp = self.accelerator.num_processes > 1 and not (self.is_fsdp_enabled or self.is_deepspeed_enabled)
        if uses_ddp and not any(isinstance(part, DistributedDataParallel) for part in self.model_wrapped.modules()):
            # After an evaluation, accelerate would take the model for ready, and each process would train on its own.
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model
        return super()._prepare_for_training(*args, **kwargs)

    def _prepare_input(self, data: Any) -> Any:
        if not (self.is_deepspeed_enabled and isinstance(data, dict)):
            return super()._prepare_input(data)
        # transformers would round these to the model's 16 bits, as if they were inputs of the model.
        exact = {name: data[name] for name in _NUMBERS_FOR_THE_LOSS if name in data}
        return super()._prepare_input(data) | send_to_device(exact, self.args.device)


def like_the_policys_pass(forward: Callable, model: nn.Module) -> Callable:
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
