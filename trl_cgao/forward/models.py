"""The forward pass of a language model, or of a classifier built on one, over a `Packing`."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput
from trl.trainer.utils import FusedCausalLMOutput

from ..compat.models import attention_implementation, rebind_float32_head
from .attention import PackedAttention
from .encoder_decoder import ENCODER_DECODER_TYPES, decoder_states, last_states
from .gpt2 import adapt_gpt2
from .gpt_neo import adapt_gpt_neo
from .head import score_tokens
from .mask import Attention, AttentionMask
from .packing import Packing
from .sharded import unsharded_class, with_whole_weights
from .wrapping import hide_patches_from_copies, is_wrapped, wrap_forward

# In these, tokens meet only in attention, and the logits are the output layer's. The tests prove each one exact.
PACKED_MODEL_TYPES = frozenset(
    ["gemma", "gpt2", "gpt_neo", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3", "starcoder2"]
)


def packing_obstacle(model: nn.Module) -> str | None:
    """Why packing is not known to be exact for `model`, or None if it is."""
    base = base_of(model)
    config, head, architecture = base.config, base.get_output_embeddings(), unsharded_class(base)
    attention = "eager" if config.model_type == "gpt_neo" else "sdpa"
    tested = ENCODER_DECODER_TYPES if config.is_encoder_decoder else PACKED_MODEL_TYPES
    if config.model_type not in tested or not architecture.__module__.startswith("transformers.models."):
        return f"{architecture.__name__} is not one of the tested architectures"
    if attention_implementation(base) != attention and not config.is_encoder_decoder:
        return f"its attention is {attention_implementation(base)!r}, not {attention!r}"
    if _classifier_head(base) is None and not _is_plain_linear(head):
        return "its output layer is wrapped, offloaded or has a bias"
    if any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in base.modules()):
        return "its rotary embedding changes with the length of the batch"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "its adapter is not a plain LoRA"
    return None


def _is_plain_linear(head: Any) -> bool:
    return head is not None and unsharded_class(head) is nn.Linear and head.bias is None and not head.weight.is_meta


def is_seq2seq(model: Any) -> bool:
    """Whether `model` is an encoder-decoder language model. It must be packed, since TRL trains only causal ones."""
    return model.config.is_encoder_decoder and base_of(model).can_generate()


def enable_packing(model: nn.Module) -> None:
    """Let `model` be called with `packing=...`. Other calls are unchanged, and so is a model that packs already.

    A language model then takes `labels` and returns TRL's `FusedCausalLMOutput`. A classifier returns its logits.

    Args:
        model: A transformers or PEFT model for which `packing_obstacle` returns None.

    Example:
        >>> enable_packing(model)
        >>> packing = Packing.from_padded(input_ids, attention_mask, group_equal(prompts))
        >>> log_probs = model(packing=packing, labels=labels).log_probs
    """
    base = base_of(model)
    handler: Callable = _score_labels if _classifier_head(base) is None else _classify
    if not is_wrapped(base, handler):
        adapt_gpt2(base)
        adapt_gpt_neo(base)
        wrap_forward(base, "packing", handler)


def isolate_copies(model: nn.Module) -> None:
    """Make `copy.deepcopy(model)` run its own weights, although TRL has patched `model` with closures over it.

    Call it after TRL's `__init__`, on a PEFT or a plain model. A copy lacks TRL's fused head, and the autocast that
    accelerate gave a reference model, until a trainer adds them again.
    """
    base = base_of(model)
    hide_patches_from_copies(base)
    rebind_float32_head(base.get_output_embeddings())


def disable_attention_dropout(model: nn.Module) -> None:
    """Switch off the dropout that T5 and others keep as a number. TRL finds only `nn.Dropout` modules."""
    for module in model.modules():
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def keep_4bit_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights on a CPU, which it does in eval mode and has no gradient for."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def hidden_states(model: Any, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The backbone's last hidden states (N, size) for `tokens` (N,), on the device of those."""
    window = getattr(model.config, "sliding_window", None)
    mask: AttentionMask | dict[str, AttentionMask] = AttentionMask.of(attention, window)
    if getattr(model.config, "layer_types", None):
        mask = {"full_attention": AttentionMask.of(attention), "sliding_attention": AttentionMask.of(attention, window)}
    output = model.base_model(
        input_ids=tokens[None], position_ids=positions[None], attention_mask=mask, use_cache=False
    )
    return output.last_hidden_state[0].to(tokens.device)


def base_of(model: Any) -> Any:
    """The transformers model, without PEFT's wrapper."""
    return model.get_base_model() if is_peft_model(model) else model


def _states_at(model: Any, packing: Packing, index: Tensor) -> Tensor:
    limit = model.config.max_position_embeddings
    has_position_table = hasattr(model.base_model, "wpe")
    if has_position_table and packing.index.size(1) > limit <= packing.positions.max():
        raise ValueError(f"The model has {limit} positions, and a sequence is longer. Set `max_length` to fit.")
    hidden = hidden_states(model, packing.tokens, packing.positions, PackedAttention(packing))
    return hidden.index_select(0, index)


def _classifier_head(model: Any) -> Any:
    return getattr(model, "score", getattr(model, "classification_head", None))


def _classify(model: Any, _: Callable, packing: Packing, **unused: Any) -> SequenceClassifierOutput:
    head, is_causal = _classifier_head(model), not model.config.is_encoder_decoder
    hidden = _states_at(model, packing, packing.last_tokens) if is_causal else last_states(model, packing)
    # PEFT keeps the head that it trains after the original.
    weight = list(head.parameters())[-1]
    # Rounding a reward to bfloat16 would hide small differences between replies.
    with torch.autocast(weight.device.type, enabled=False):
        return SequenceClassifierOutput(logits=head(hidden.to(weight)))


def with_label_states(model: Any, forward: Callable, project: Callable, **kwargs: Any) -> tuple[Any, Tensor]:
    """`forward`'s scores of the `labels` (R, T), and `project` of the states (R, T − 1, ·) that predict them."""
    states: list[Tensor] = []
    if "packing" in kwargs:
        output = forward(**kwargs, keep_states=states.append)
        return output, _at_labels(project(states[0]), kwargs["labels"])
    with model.base_model.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
        return forward(**kwargs), project(states[0][:, :-1])


def _at_labels(values: Tensor, labels: Tensor) -> Tensor:
    """`values` (labels, …) laid out as (R, T − 1, …), with zeros where there is no label."""
    scored = (labels[:, 1:] != -100).view(len(labels), -1, *[1] * (values.dim() - 1))
    empty = values.new_zeros(*scored.shape[:2], *values.shape[1:], device=labels.device)
    return empty.masked_scatter(scored, values.to(labels.device))


def _score_labels(
    model: Any,
    _: Callable,
    packing: Packing,
    labels: Tensor,
    statistics: bool = False,
    temperature: float = 1.0,
    keep_states: Callable = lambda _: None,
    **unused: Any,
) -> FusedCausalLMOutput:
    """Scores (R, T − 1) of the `labels` (R, T) that are not −100, and zeros elsewhere."""
    head = model.get_output_embeddings()
    scored = (labels[:, 1:] != -100).nonzero(as_tuple=True)
    if is_seq2seq(model):
        hidden = decoder_states(model, packing, labels).to(head.weight.device)
    else:
        hidden = _states_at(model, packing, packing.index[scored]).to(head.weight.device)
    keep_states(hidden)
    targets = labels[:, 1:][scored].to(hidden.device)
    scores = with_whole_weights(head, lambda x: score_tokens(x, head, targets, statistics, temperature), hidden)
    return FusedCausalLMOutput(**{name: _at_labels(score, labels) for name, score in scores._asdict().items()})
