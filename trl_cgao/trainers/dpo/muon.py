"""Muon for an adapter. It whitens each update, so that opponents' dispute does not drown what they share."""

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from .trainer import CGAODPOTrainer


def muon_for(trainer: CGAODPOTrainer) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The optimizer's class and arguments, as transformers' `optimizer_cls_and_kwargs`."""
    if trainer.optimizer is not None:
        raise ValueError("Give either `use_muon` or an optimizer of your own in `optimizers`.")
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("`use_muon` needs whole matrices, so it does not work under FSDP or DeepSpeed.")
    for name, weight in trainer.model.named_parameters():
        if weight.requires_grad and not (".lora_" in name and weight.dim() == 2):
            raise ValueError(f"`use_muon` trains only LoRA's matrices, and not {name}. Use a plain LoRA adapter.")
    # This scaling gives the updates the size of AdamW's, so the same learning rates serve.
    return torch.optim.Muon, {"lr": trainer.args.learning_rate, "adjust_lr_fn": "match_rms_adamw"}
