"""The part of a recipe that says which model to train."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any

from accelerate import PartialState
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..forward import is_adapter, load_language_model, task_of
from ..rewards.loading import load_tokenizer

logger = logging.getLogger(__name__)


@dataclass
class ModelOptions(ModelConfig):
    """TRL's model options. `model_name_or_path` may also be an adapter, whose training then continues."""

    dtype: str | None = field(
        default=None,
        metadata={
            "help": "The type of the weights. By default bfloat16 under LoRA where it is fast, and else float32.",
            "choices": ["auto", "bfloat16", "float16", "float32"],
        },
    )

    def trainer_arguments(self, args: Any) -> dict[str, Any]:
        """The arguments that give a TRL trainer this model. Sets `args.model_init_kwargs`."""
        if not (name := self.model_name_or_path):
            raise ValueError("`model_name_or_path` is required.")
        continues = is_adapter(name, self.model_revision)
        # Small updates vanish in bfloat16 weights, so only frozen ones get that type.
        dtype = self.dtype or ("bfloat16" if args.bf16 and (self.use_peft or continues) else "float32")
        loading = {
            "revision": self.model_revision,
            "trust_remote_code": args.trust_remote_code,
            "attn_implementation": self.attn_implementation,
            "dtype": dtype,
        } | (args.model_init_kwargs or {})
        # Without a type, 4-bit layers would compute in float32.
        quantization = get_quantization_config(replace(self, dtype=dtype))
        if not continues:
            args.model_init_kwargs = loading
            if (adapter := get_peft_config(self)) and adapter.task_type == "CAUSAL_LM":
                adapter.task_type = task_of(name, **loading)
            return {"model": name, "peft_config": adapter, "quantization_config": quantization}
        if quantization is not None:
            loading |= {"quantization_config": quantization, "device_map": {"": PartialState().device}}
        model = self.load_adapter(name, **loading)
        adapter = model.peft_config["default"]
        if self.use_peft and (getattr(adapter, "r", None), getattr(adapter, "lora_alpha", None)) != (
            self.lora_r,
            self.lora_alpha,
        ):
            logger.warning("%s is an adapter, so its own settings hold and the `lora_` options do not.", name)
        tokenizer = load_tokenizer(name, model, trust_remote_code=args.trust_remote_code)
        return {"model": model, "processing_class": tokenizer}

    def load_adapter(self, name: str, **loading: Any) -> Any:
        return load_language_model(name, is_trainable=True, **loading)
