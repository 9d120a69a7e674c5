"""Loading a language model, whole or as an adapter."""

from typing import Any

from peft import AutoPeftModelForCausalLM, PeftConfig
from transformers import AutoModelForCausalLM
from transformers.utils import find_adapter_config_file


def is_adapter(name: str, revision: str | None = None) -> bool:
    return find_adapter_config_file(name, revision=revision) is not None


def load_language_model(name: str, **loading: Any) -> Any:
    """The model in a folder or on the hub. `loading` goes to `from_pretrained`."""
    revision = loading.get("revision")
    if not is_adapter(name, revision):
        return AutoModelForCausalLM.from_pretrained(name, **loading)
    adapter = PeftConfig.from_pretrained(name, revision=revision)
    if adapter.task_type not in (None, "CAUSAL_LM"):
        raise ValueError(f"{name} is an adapter for {adapter.task_type}, not for a language model.")
    adapter.task_type = "CAUSAL_LM"
    return AutoPeftModelForCausalLM.from_pretrained(name, config=adapter, **loading)
