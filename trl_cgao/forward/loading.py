"""Loading a model, whole or as an adapter, as it was trained. A weight that is missing or unused is an error."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from peft import PeftConfig, load_peft_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, PretrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, find_adapter_config_file
from trl.trainer.utils import create_model_from_path

from ..checks import InputError
from ..compat.models import find_file, load_peft_model

# The arguments of `from_pretrained` that say where a model's files are.
_FILE_OPTIONS = ("revision", "subfolder", "token", "cache_dir")


def file_options(loading: dict[str, Any]) -> dict[str, Any]:
    return {key: loading[key] for key in _FILE_OPTIONS if loading.get(key) is not None}


def is_adapter(name: str, **loading: Any) -> bool:
    # In a folder, older versions of transformers would ignore `subfolder`.
    if Path(name).is_dir():
        return Path(name, loading.get("subfolder") or "", ADAPTER_CONFIG_NAME).is_file()
    return find_adapter_config_file(name, **file_options(loading)) is not None


def task_of(name: str, **loading: Any) -> str:
    """PEFT's `task_type` for a whole language model."""
    return _task(_config_of(name, loading))


def _task(config: PretrainedConfig) -> str:
    return "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"


def check_language_model(name: str, **loading: Any) -> PeftConfig | None:
    """Finds what `load_language_model` would refuse, without loading weights. Returns an adapter's config."""
    return _checked_configs(name, loading)[1]


def _checked_configs(name: str, loading: dict[str, Any]) -> tuple[PretrainedConfig, PeftConfig | None]:
    """The config of the model or of its base model, and that of the adapter if `name` is one."""
    if not is_adapter(name, **loading):
        if Path(name).is_dir() and not Path(name, "config.json").exists():
            raise InputError(f"{name} holds no model. If its run is unfinished, name one of its checkpoints.")
        config = _config_of(name, loading)
        if "ForSequenceClassification" in str(config.architectures):
            raise InputError(f"{name} is a classifier, not a language model.")
        return config, None
    adapter = PeftConfig.from_pretrained(name, **file_options(loading))
    base = adapter.base_model_name_or_path
    try:
        config = _config_of(base, _base_loading(adapter, loading))
    except OSError as error:
        raise OSError(f"The base model of {name}, {base}, is no folder as seen from here, nor on the hub.") from error
    if adapter.task_type not in (None, _task(config)):
        raise InputError(f"{name} is an adapter for {adapter.task_type}, not for a language model.")
    adapter.task_type = _task(config)
    return config, adapter


def load_language_model(name: str, is_trainable: bool = False, **loading: Any) -> Any:
    """The model in a folder or on the hub. `loading` goes to `from_pretrained`."""
    config, adapter = _checked_configs(name, loading)
    if adapter is None:
        model, missing = load_whole(name, _classes_for(config)[0], **loading)
        check_none_missing(name, "language model", missing)
        return model
    # Layers have other names in each class, so only the one that was trained takes the adapter's weights.
    errors = []
    for model_class in _classes_for(config):
        base, missing = load_base(name, adapter, model_class, **loading)
        check_none_missing(adapter.base_model_name_or_path, "language model", missing)
        try:
            return add_saved_adapter(base, name, adapter, is_trainable, **loading)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def load_whole(name: str, model_class: Any, **loading: Any) -> tuple[Any, set[str]]:
    """A whole model by way of TRL's own loader, and the names of the weights that its files lack."""
    defaults = {"dtype": "auto", "device_map": None, "trust_remote_code": False}
    model, report = create_model_from_path(name, model_class, output_loading_info=True, **defaults | loading)
    return model, set(report["missing_keys"])


def load_base(name: str, adapter: Any, model_class: Any, **loading: Any) -> tuple[Any, set[str]]:
    """`load_whole` for the base of the adapter `name`, with any tokens that its training added."""
    base, missing = load_whole(adapter.base_model_name_or_path, model_class, **_base_loading(adapter, loading))
    embeddings = base.get_input_embeddings()
    place = next(place for place, module in base.named_modules() if module is embeddings)
    # PEFT saves embeddings that were resized, and they may have spare rows beyond the tokenizer's.
    saved = [
        len(weight)
        for key, weight in load_peft_weights(name, device="cpu", **file_options(loading)).items()
        if f".{place}." in key and key.endswith(".weight")
    ]
    if saved and saved[0] != embeddings.num_embeddings:
        base.resize_token_embeddings(saved[0], mean_resizing=False)
    return base, missing


def add_saved_adapter(base: Any, name: str, adapter: Any, is_trainable: bool, **loading: Any) -> Any:
    try:
        return load_peft_model(base, name, adapter, is_trainable, **file_options(loading))
    except (RuntimeError, KeyError, ValueError) as error:
        described = f"{adapter.base_model_name_or_path} ({type(base).__name__})"
        raise InputError(f"The adapter {name} does not fit its base model, {described}: {error!s:.400}") from error


def check_none_missing(name: str, kind: str, missing: Iterable[str]) -> None:
    if missing := sorted(missing):
        raise InputError(f"{name} is not a trained {kind}: it lacks {missing[:3]}.")


def load_tokenizer(name: str, **loading: Any) -> Any:
    """The tokenizer saved with a model or an adapter, or else that of the adapter's base model."""
    files = file_options(loading)
    has_own = find_file(name, "tokenizer_config.json", **files)
    if not has_own and is_adapter(name, **loading):
        adapter = PeftConfig.from_pretrained(name, **files)
        return load_tokenizer(adapter.base_model_name_or_path, **_base_loading(adapter, loading))
    return AutoTokenizer.from_pretrained(name, trust_remote_code=loading.get("trust_remote_code", False), **files)


def _classes_for(config: PretrainedConfig) -> list[Any]:
    """The class that TRL trains when given the model's name, and then the one that a user's own script would load."""
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if not config.architectures:
        return [auto_class]
    saved_as = getattr(transformers, config.architectures[0], None)
    if saved_as is None:
        # TRL finds the class of a model that comes with its own code.
        return [auto_class if config.is_encoder_decoder else None]
    return [saved_as, auto_class] if saved_as.can_generate() else [auto_class]


def _config_of(name: str, loading: dict[str, Any]) -> PretrainedConfig:
    trust = loading.get("trust_remote_code", False)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust, **file_options(loading))
    except OSError as error:
        raise OSError(f"{name} is no folder with a model, and could not be had from the hub: {error}") from error


def _base_loading(adapter: Any, loading: dict[str, Any]) -> dict[str, Any]:
    """`revision` and `subfolder` find the adapter, which names its base model's revision itself."""
    return {key: value for key, value in loading.items() if key != "subfolder"} | {"revision": adapter.revision}
