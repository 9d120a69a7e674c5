"""Loading a language model, whole or as an adapter."""

from typing import Any

from peft import AutoPeftModelForCausalLM, AutoPeftModelForSeq2SeqLM, PeftConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.utils import find_adapter_config_file

_CLASSES = {
    "CAUSAL_LM": (AutoModelForCausalLM, AutoPeftModelForCausalLM),
    "SEQ_2_SEQ_LM": (AutoModelForSeq2SeqLM, AutoPeftModelForSeq2SeqLM),
}


def is_adapter(name: str, revision: str | None = None) -> bool:
    return find_adapter_config_file(name, revision=revision) is not None


def task_of(name: str, **loading: Any) -> str:
    """PEFT's `task_type` for a whole language model."""
    options = {
        key: loading[key]
        for key in ("revision", "subfolder", "token", "cache_dir", "trust_remote_code")
        if key in loading
    }
    return "SEQ_2_SEQ_LM" if AutoConfig.from_pretrained(name, **options).is_encoder_decoder else "CAUSAL_LM"


def check_language_model(name: str, **loading: Any) -> Any:
    """Finds what `load_language_model` would refuse, without loading weights. Returns an adapter's config."""
    if not is_adapter(name, loading.get("revision")):
        task_of(name, **loading)
        return None
    adapter = PeftConfig.from_pretrained(name, revision=loading.get("revision"))
    try:
        task = task_of(adapter.base_model_name_or_path, trust_remote_code=loading.get("trust_remote_code", False))
    except OSError as error:
        base = adapter.base_model_name_or_path
        raise OSError(f"The base model of {name}, {base}, is no folder as seen from here, nor on the hub.") from error
    if adapter.task_type not in (None, task):
        raise ValueError(f"{name} is an adapter for {adapter.task_type}, not for a language model.")
    adapter.task_type = task
    return adapter


def load_language_model(name: str, **loading: Any) -> Any:
    """The model in a folder or on the hub. `loading` goes to `from_pretrained`."""
    if not is_adapter(name, loading.get("revision")):
        return _CLASSES[task_of(name, **loading)][0].from_pretrained(name, **loading)
    adapter = check_language_model(name, **loading)
    return _CLASSES[adapter.task_type][1].from_pretrained(name, config=adapter, **loading)
