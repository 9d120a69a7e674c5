"""A causal language model's forward pass over a `Packing`."""

import functools
from types import MethodType
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from .attention import PackedMask
from .gpt_neo import adapt_gpt_neo
from .head import score_tokens
from .packing import Packing

# In these, tokens meet only in attention, and the logits are the output layer's. The tests prove each one exact.
PACKED_MODEL_TYPES = frozenset(
    ["gemma", "gpt2", "gpt_neo", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3", "starcoder2"]
)


def packing_obstacle(model: nn.Module) -> str | None:
    """Why packing is not known to be exact for `model`, or None if it is."""
    base: Any = _base(model)
    config, head = base.config, base.get_output_embeddings()
    attention = "eager" if config.model_type == "gpt_neo" else "sdpa"
    if config.model_type not in PACKED_MODEL_TYPES or not type(base).__module__.startswith("transformers.models."):
        return f"{type(base).__name__} is not one of the tested architectures"
    if config._attn_implementation != attention:
        return f"its attention is {config._attn_implementation!r}, not {attention!r}"
    if type(head) is not nn.Linear or head.bias is not None or head.weight.is_meta:
        return "its output layer is wrapped, offloaded or has a bias"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length of the batch"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "its adapter is not a plain LoRA"
    return None


def enable_packing(model: nn.Module) -> None:
    """Let `model` be called as `model(packing=..., labels=...)`, for TRL's fused output. Other calls are unchanged.

    The pass goes through `forward` so that DDP, autocast and PEFT wrap it as they wrap any other.
    """
    base = _base(model)
    adapt_gpt_neo(base)
    plain_forward = base.forward

    # `generate` checks its arguments against this signature.
    @functools.wraps(type(base).forward)
    def forward(self: nn.Module, *args: Any, packing: Packing | None = None, **kwargs: Any) -> Any:
        if packing is None:
            return plain_forward(*args, **kwargs)
        return _score_labels(self, packing, kwargs["labels"], kwargs.get("statistics", False))

    base.forward = MethodType(forward, base)


def hidden_states(model: Any, packing: Packing) -> Tensor:
    """The backbone's last hidden states (N, size)."""
    limit = model.config.max_position_embeddings
    if (
        not hasattr(model.config, "rope_parameters")
        and packing.index.size(1) > limit
        and packing.positions.max() >= limit
    ):
        raise ValueError(
            f"The model has {limit} positions, and a sequence is longer. Set `max_length` to at most that."
        )
    window = getattr(model.config, "sliding_window", None)
    mask: PackedMask | dict[str, PackedMask] = PackedMask.of(packing, window)
    if getattr(model.config, "layer_types", None):
        mask = {"full_attention": PackedMask.of(packing), "sliding_attention": PackedMask.of(packing, window)}
    output = model.base_model(
        input_ids=packing.tokens[None], position_ids=packing.positions[None], attention_mask=mask, use_cache=False
    )
    return output.last_hidden_state[0]


def _score_labels(model: Any, packing: Packing, labels: Tensor, statistics: bool) -> FusedCausalLMOutput:
    """Scores (R, T − 1) of the `labels` (R, T) that are not −100, and zeros elsewhere."""
    head = model.get_output_embeddings()
    scored = (labels[:, 1:] != -100).nonzero(as_tuple=True)
    hidden = hidden_states(model, packing)
    hidden = hidden.index_select(0, packing.index[scored].to(hidden.device))
    scores = score_tokens(hidden.to(head.weight.device), head, labels[:, 1:][scored].to(head.weight.device), statistics)
    return FusedCausalLMOutput(
        **{
            name: torch.zeros_like(labels[:, 1:], dtype=score.dtype).index_put(scored, score.to(labels.device))
            for name, score in scores._asdict().items()
        }
    )


def _base(model: Any) -> nn.Module:
    return model.get_base_model() if is_peft_model(model) else model
