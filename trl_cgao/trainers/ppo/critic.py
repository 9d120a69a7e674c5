"""A value head for each stakeholder, on the policy's own backbone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...forward import base_of, with_label_states, wrap_forward

CRITIC = "value_heads"


@dataclass
class ActorCriticOutput(ModelOutput):
    """DDP follows only declared fields. `state_values` (R, T − 1, n) are those of the states before the labels."""

    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None
    state_values: Tensor | None = None


def add_critic(model: nn.Module, n: int) -> nn.Linear:
    """Add the heads, at 0, and let `model(..., with_values=True)` return an `ActorCriticOutput`."""
    base = base_of(model)
    embedding = base.get_output_embeddings().weight
    heads = nn.utils.skip_init(nn.Linear, embedding.size(1), n, device=embedding.device)
    for parameter in heads.parameters():
        nn.init.zeros_(parameter)
    base.add_module(CRITIC, heads)
    base.register_state_dict_post_hook(_leave_out_critic)
    heads.register_load_state_dict_pre_hook(_keep_if_missing)
    wrap_forward(base, "with_values", _forward_with_values)
    return heads


def hide_critic_from_vllm(generation: Any) -> None:
    """TRL's `VLLMGeneration` sends every weight of the model, and vLLM refuses a name that it does not know."""
    weights = generation._iter_named_params
    generation._iter_named_params = lambda: (item for item in weights() if CRITIC not in item[0].split("."))


def _leave_out_critic(model: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """A saved or merged model is the policy alone. Checkpoints hold the critic in their own state."""
    for name in ("weight", "bias"):
        state.pop(f"{prefix}{CRITIC}.{name}", None)


def _keep_if_missing(heads: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """DeepSpeed loads a whole model's checkpoint strictly."""
    for name, value in heads.named_parameters():
        state.setdefault(prefix + name, value.detach())


def _forward_with_values(model: Any, forward: Any, _: bool, **kwargs: Any) -> ActorCriticOutput:
    heads = getattr(model, CRITIC)

    def values_of(states: Tensor) -> Tensor:
        with torch.autocast(heads.weight.device.type, enabled=False):
            return heads(states.to(heads.weight))

    output, values = with_label_states(model, forward, values_of, **kwargs)
    return ActorCriticOutput(output.log_probs, output.entropy, output.aux_loss, values)
