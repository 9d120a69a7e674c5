"""Starting from a saved adapter, and refusing one whose training could not be measured, saved or resumed."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from accelerate.utils import is_peft_model
from peft import PeftConfig

from ..checks import InputError
from ..forward import is_adapter, load_language_model, load_tokenizer
from ..forward.loading import file_options

# These change the base model's weights in a way that loading the adapter does not repeat.
_UNREPEATABLE_INITIALISATIONS = ("pissa_niter", "corda", "astra", "loftq", "lora_ga")
# PEFT puts an adapter's name into those of its weights, except for the prompts of Llama-Adapter.
_IN_THE_ADAPTER = re.compile(r"[._]default\b|\.adaption_")
_NO_BEARING_ON_THE_WEIGHTS = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")


class StartingPoint(NamedTuple):
    """What to give TRL's trainer, and the name under which the model is saved, if it was given by name."""

    model: Any
    processing_class: Any
    args: Any
    name: str | None


def loading_options(args: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` with which TRL loads a model that is given by name."""
    return {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})


def starting_point(
    model: Any, processing_class: Any, args: Any, trl_kwargs: dict[str, Any], load: Callable = load_language_model
) -> StartingPoint:
    """TRL loads only whole models by name, so an adapter is loaded here, to be trained further.

    Args:
        trl_kwargs: The trainer's other arguments. They lose `quantization_config` once it has been applied.
    """
    if not isinstance(model, str | os.PathLike):
        return StartingPoint(model, processing_class, args, None)
    name, loading = os.fspath(model), loading_options(args)
    if not is_adapter(name, **loading):
        if loading.get("subfolder"):
            raise InputError("A saved run cannot name its model's `subfolder`. Give the subfolder's own path instead.")
        return StartingPoint(name, processing_class, args, name)
    if trl_kwargs.get("peft_config") is not None:
        raise InputError(f"{name} is an adapter, which is trained further as it is. Leave out `peft_config`.")
    if PeftConfig.from_pretrained(name, **file_options(loading)).is_prompt_learning:
        raise InputError(f"{name} is a learned prompt, which PEFT cannot train further.")
    if quantization := trl_kwargs.pop("quantization_config", None):
        loading = {"quantization_config": quantization, "device_map": {"": args.device}} | loading
    model = load(name, is_trainable=True, **{"dtype": "float32"} | loading)
    # TRL would warn that they go unused.
    args = copy.copy(args)
    args.model_init_kwargs = None
    return StartingPoint(model, processing_class or load_tokenizer(name, **loading), args, name)


def check_adapter(model: Any, is_own_reference: bool) -> None:
    """Refuses an adapter that would be saved or measured wrongly.

    Args:
        is_own_reference: Whether the reference policy is this model with its adapter switched off.
    """
    if not is_peft_model(model):
        return
    if model.active_adapters != ["default"]:
        raise InputError(f"The adapter that is trained must be named 'default', got {model.active_adapters}.")
    adapter = model.peft_config["default"]
    task = ("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM") if model.can_generate() else "SEQ_CLS"
    if adapter.task_type not in (None, task):
        raise InputError(f"An adapter for this model needs `task_type={task!r}`.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("The adapter is frozen. Load it with `is_trainable=True`, or leave out `inference_mode`.")
    if (start := str(getattr(adapter, "init_lora_weights", "")).lower()).startswith(_UNREPEATABLE_INITIALISATIONS):
        raise InputError(
            f"`init_lora_weights={start!r}` changes the base model in a way that loading the adapter does not repeat. "
            "Use `pissa` or `olora`, or save the changed base model and the adapter first, as PEFT's guides show."
        )
    if "ref" in model.peft_config and getattr(adapter, "layer_replication", None):
        raise InputError(
            "An adapter with `layer_replication` cannot be its own reference. Merge it into its base first."
        )
    saves_biases = getattr(adapter, "bias", "none") != "none"
    for name, weight in model.named_parameters():
        if not weight.requires_grad or _IN_THE_ADAPTER.search(name):
            continue
        if not (saves_biases and name.endswith(".bias")):
            raise InputError(f"{name} would be trained, but not saved with the adapter. List it in `modules_to_save`.")
        if is_own_reference:
            raise InputError(
                f"`bias={adapter.bias!r}` trains the base model's biases, so the reference policy would move too. "
                "Use `bias='none'`."
            )


@torch.no_grad()
def check_adapter_runs(model: Any) -> None:
    """Some adapters need inputs that the trainers do not give, or outputs that TRL's forward pass does not."""
    ids, was_training = torch.ones(2, 2, dtype=torch.long, device=model.device), model.training
    scoring = {"labels": ids, "fused_lm_head": True} if model.can_generate() else {}
    try:
        model.eval()(input_ids=ids, attention_mask=ids, **scoring)["log_probs" if scoring else "logits"]
    except (AttributeError, TypeError, ValueError, KeyError) as error:
        kind = type(model.peft_config["default"]).__name__
        raise InputError(f"This {kind} cannot be trained, because TRL's forward pass fails with it: {error}") from error
    finally:
        model.train(was_training)


def check_same_adapter(model: Any, checkpoint: str) -> None:
    """A checkpoint's weights mean something else in an adapter with other settings, or are left out in silence."""
    if is_adapter(checkpoint) != is_peft_model(model):
        kinds = ("an adapter", "a whole model") if is_adapter(checkpoint) else ("a whole model", "an adapter")
        raise InputError(f"{checkpoint} holds {kinds[0]}, and this run trains {kinds[1]}.")
    if not is_peft_model(model):
        return
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if any(name.startswith("prompt_encoder.") and "embedding" not in name for name in trained):
        raise InputError(f"{checkpoint} cannot be resumed: PEFT saves a learned prompt without its encoder.")
    saved, own = (_settings_of(c) for c in (PeftConfig.from_pretrained(checkpoint), model.peft_config["default"]))
    for name in own:
        if saved.get(name) != own[name]:
            raise InputError(
                f"{checkpoint} was trained with the adapter's `{name}` at {saved.get(name)}, not {own[name]}."
            )


def _settings_of(adapter: Any) -> dict[str, Any]:
    settings = asdict(adapter)
    relevant = (name for name in settings if name not in _NO_BEARING_ON_THE_WEIGHTS and "dropout" not in name)
    return {name: _comparable(settings[name]) or None for name in relevant}


def _comparable(value: Any) -> Any:
    """Saving turns sets and tuples into lists, in any order."""
    return sorted(map(_comparable, value), key=str) if isinstance(value, set | list | tuple) else value
