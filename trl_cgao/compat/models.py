"""What models and their loading need of the Hugging Face libraries that is private, or differs between versions."""

from functools import partial
from inspect import signature
from typing import Any

from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoSelfAttention
from transformers.models.t5.modeling_t5 import T5Stack
from transformers.utils import cached_file

# The name under which T5's decoder takes its cache. It would silently ignore the other.
T5_CACHE_ARGUMENT = "cache" if "cache" in signature(T5Stack.forward).parameters else "past_key_values"

# Older versions of PEFT take this argument and ignore it.
_STRICT: dict[str, Any] = {"strict_adapter_check": "error"}
_PEFT_IS_STRICT = _STRICT.keys() <= signature(PeftModel.load_adapter).parameters.keys()
_LOADED_APART = ("prompt_encoder", "vblora_vector_bank", ".tinylora_v.", ".unilora_theta_d.", ".vera_A", ".vera_B")


def find_file(name: str, file: str, **options: Any) -> str | None:
    """The local path of `file` of the model `name`, in a folder or on the hub, or None if the model has no such file.

    `options` are those of `cached_file`, such as `revision`.
    """
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)


def load_peft_model(base: nn.Module, name: str, config: PeftConfig, is_trainable: bool, **options: Any) -> PeftModel:
    """`PeftModel.from_pretrained`, which raises `RuntimeError` if one of the adapter's weights is missing or unused."""
    model = PeftModel.from_pretrained(base, name, config=config, is_trainable=is_trainable, **_STRICT, **options)
    if not _PEFT_IS_STRICT:
        # Only `load_adapter` tells which weights did not fit.
        load_adapter(model, name, "default", is_trainable=is_trainable, **options)
    return model


def load_adapter(model: PeftModel, name: str, adapter_name: str, **options: Any) -> None:
    """`model.load_adapter`, which raises `RuntimeError` if one of the adapter's weights is missing or unused."""
    report = model.load_adapter(name, adapter_name, **_STRICT, **options)
    # Virtual tokens, whose names have no dot, and weights that all layers share are restored in another way.
    keys = (key for key in report.missing_keys + report.unexpected_keys if "." in key)
    if misfits := [key for key in keys if not any(part in key for part in _LOADED_APART)]:
        raise RuntimeError(f"These weights of the adapter {name} are missing or unused: {misfits}")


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
