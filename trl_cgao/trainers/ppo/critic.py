"""A value head for each stakeholder, on the policy's own backbone."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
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


class Critic:
    """Adds `n` value heads, at 0, to `model`. `model(..., with_values=True)` then gives an `ActorCriticOutput`."""

    def __init__(self, model: nn.Module, n: int) -> None:
        base = base_of(model)
        embedding = base.get_output_embeddings().weight
        self.heads = nn.utils.skip_init(nn.Linear, embedding.size(1), n, device=embedding.device)
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)
        base.add_module(CRITIC, self.heads)
        base.register_state_dict_post_hook(_leave_out_critic)
        self.heads.register_load_state_dict_pre_hook(_keep_if_missing)
        wrap_forward(base, "with_values", _forward_with_values)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: value.float().cpu().numpy() for name, value in self.heads.state_dict().items()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.heads.load_state_dict({name: torch.tensor(value) for name, value in state.items()})


@dataclass
class ActorCritic:
    """Is called like `model`, and keeps the critic's values. TRL's methods return only the log-probabilities."""

    model: nn.Module
    outputs: list[Tensor] = field(default_factory=list)

    def __call__(self, **inputs: Any) -> ActorCriticOutput:
        output = self.model(**inputs, with_values=True)
        self.outputs.append(output.state_values)
        return output

    def values(self, reply_length: int) -> Tensor:
        """(B, T, n) for the replies' tokens in all the calls so far."""
        return torch.cat(self.outputs)[:, -reply_length:]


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
