"""What the forward pass and the loaders need of transformers, TRL, PEFT and accelerate that is not public API."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention
from transformers.utils import cached_file


def find_file(name: str, file: str, **options: Any) -> str | None:
    """The local path of `file` of the model `name`, in a folder or on the hub, or None if the model has no such file.

    A hub that cannot be reached is still an error. `options` are those of `cached_file`, such as `revision`.
    """
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)


def attention_implementation(model: PreTrainedModel) -> str:
    """The `attn_implementation` that `model` runs with, such as `"sdpa"`."""
    return model.config._attn_implementation


def inputs_never_moved(model: PreTrainedModel) -> str | list[str] | None:
    """The arguments, such as the cache, that accelerate must not move to each layer's device in a split model."""
    return model._skip_keys_device_placement


def forget_forward_before_autocast(model: nn.Module) -> None:
    """Drop accelerate's reference to the `forward` that it wrapped in autocast, once we have wrapped that in turn.

    accelerate still needs the attribute to be set. Its old value would keep `model` alive in every deep copy.
    """
    if "_original_forward" in vars(model):
        vars(model)["_original_forward"] = model.forward


def rebind_float32_head(head: nn.Module | None) -> None:
    """Replace the closure that TRL's `cast_lm_head_to_fp32` puts on the output layer by one that `deepcopy` follows."""
    if head is not None and getattr(head.forward, "__name__", None) == "cast_forward_to_fp32":
        head.forward = partial(_linear_in_float32, head)


def _linear_in_float32(head: Any, states: Tensor) -> Tensor:
    return nn.functional.linear(states.float(), head.weight.float(), None if head.bias is None else head.bias.float())


class PackedGPTNeoSelfAttention(GPTNeoSelfAttention):
    """GPT-Neo's attention, taught to call the `attention` of an `AttentionMask`.

    GPT-Neo predates transformers' attention interface. Overriding its public `forward` would not do, since the hooks of
    a `device_map` keep calling the `forward` that they found.
    """

    def _attn(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *more: Any
    ) -> tuple[Tensor, Tensor | None]:
        if not hasattr(attention_mask, "attention"):
            return super()._attn(query, key, value, attention_mask, *more)
        window = self.config.window_size if self.attention_type == "local" else None
        dropout = self.attn_dropout.p if self.training else 0.0
        # GPT-Neo does not scale its scores by 1/√d.
        return attention_mask.attention(query, key, value, window, scale=1.0, dropout_p=dropout), None
