"""The options that say which model to train, and how to load it."""

import copy
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from peft import PeftConfig
from transformers import Trainer, TrainingArguments
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..data.row_format import RowFormat
from ..forward import is_adapter, load_tokenizer, task_of
from ..forward.loading import file_options

logger = logging.getLogger(__name__)


@dataclass
class ModelOptions(ModelConfig):
    """TRL's model options. `model_name_or_path` may also be an adapter, whose training then continues."""

    # TRL's default is float32. None lets `build_trainer` choose.
    dtype: str | None = field(default=None, metadata={"choices": ["auto", "bfloat16", "float16", "float32"]})

    def loading_kwargs(self, args: TrainingArguments) -> dict[str, Any]:
        """Return the keyword arguments for `from_pretrained`. They include `dtype` only if the user chose one."""
        if not self.model_name_or_path:
            raise ValueError("`model_name_or_path` is required.")
        own = {"revision": self.model_revision, "attn_implementation": self.attn_implementation}
        chosen = {"dtype": self.dtype} if self.dtype else {}
        return own | {"trust_remote_code": args.trust_remote_code} | chosen | (args.model_init_kwargs or {})

    def build_trainer(self, make: Callable[..., Trainer], args: TrainingArguments) -> Trainer:
        """Build a trainer for this model, with its adapter, quantization and type of weights.

        Args:
            make: A trainer class, or a partial of one that already has its datasets.
            args: The trainer's config. The trainer gets a copy, so one config can serve several trainers.
        """
        name, loading = self.model_name_or_path, self.loading_kwargs(args)
        adapter = self._new_adapter(loading)
        # Small updates vanish in bfloat16 weights, so only frozen ones get that type.
        is_frozen = adapter is not None or is_adapter(name, **loading)
        dtype = loading.get("dtype") or ("bfloat16" if args.bf16 and is_frozen else "float32")

        def build(dtype: str) -> Trainer:
            own_args = copy.copy(args)
            own_args.model_init_kwargs = loading | {"dtype": dtype}
            # Without a type, 4-bit layers would compute in float32.
            quantization = get_quantization_config(replace(self, dtype=dtype))
            return make(args=own_args, model=name, peft_config=copy.deepcopy(adapter), quantization_config=quantization)

        trainer = build(dtype)
        if trainer.precision == "raised" and dtype == "bfloat16" and "dtype" not in loading:
            # The trainer found bfloat16 too coarse for this model. Loading has already rounded the weights, so load
            # them again. Otherwise the adapter would be trained on other weights than `evaluate` uses.
            del trainer
            gc.collect()
            trainer = build("float32")
        return trainer

    def _new_adapter(self, loading: dict[str, Any]) -> PeftConfig | None:
        """Return the config of the adapter to add. It is None without `use_peft`, or if the model is an adapter."""
        name = self.model_name_or_path
        if is_adapter(name, **loading):
            saved = PeftConfig.from_pretrained(name, **file_options(loading))
            sizes = getattr(saved, "r", None), getattr(saved, "lora_alpha", None)
            if self.use_peft and sizes != (self.lora_r, self.lora_alpha):
                logger.warning("%s is an adapter, so its own settings hold and the `lora_` options do not.", name)
            return None
        if (adapter := get_peft_config(self)) and adapter.task_type == "CAUSAL_LM":
            adapter.task_type = task_of(name, **loading)
        return adapter


@dataclass
class RewardModelOptions(ModelOptions):
    """`ModelOptions` for a reward model, which is a sequence classifier."""

    lora_task_type: str = "SEQ_CLS"


def default_style(name: str, **loading: Any) -> str:
    """Return the style that trl_cgao last trained the model in, or else `chat` if it has a template, or `plain`."""
    trained = RowFormat.of(name)
    style = trained.style if trained else "chat" if load_tokenizer(name, **loading).chat_template else "plain"
    if style != "plain":
        reason = "was trained so" if trained else "has a chat template"
        logger.warning("Using `--style %s`, since %s %s. `--style plain` leaves rows as they are.", style, name, reason)
    return style
