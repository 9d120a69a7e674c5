"""Keeping the adapter that training starts from, and refusing one that could not be measured, saved or resumed."""

import copy
import re
from dataclasses import asdict
from typing import Any

import torch
from accelerate.utils import is_peft_model
from peft import LoraConfig, PeftConfig

from ..checks import InputError
from ..forward import is_adapter

# These move a part of the base model's weights into the adapter, so the base alone is no longer the starting model.
_SPLITTING_INITIALISATIONS = ("pissa", "olora")
# These change the base model's weights in a way that loading the adapter does not repeat.
_UNREPEATABLE_INITIALISATIONS = ("pissa_niter", "corda", "astra", "loftq", "lora_ga")
# PEFT puts an adapter's name into those of its weights, except for the prompts of Llama-Adapter.
_IN_THE_ADAPTER = re.compile(r"[._]default\b|\.adaption_")
_NO_BEARING_ON_THE_WEIGHTS = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")


def keep_starting_adapter(model: Any, may_be_trained: bool) -> None:
    """Freeze a copy of the adapter under the name `ref`, unless switching it off gives the starting model.

    Args:
        may_be_trained: Whether the model came with its adapter, instead of getting a new one from the trainer.
    """
    adapter = copy.copy(model.peft_config.get("default"))
    if "ref" in model.peft_config or adapter is None or not (may_be_trained or splits_base_weights(adapter)):
        return
    weights = {name: weight for name, weight in model.named_parameters() if "default" in name.split(".")}
    # LoRA adds the product of two matrices, of which one starts at 0.
    changes_model = any(
        weight.any() if re.search("lora_(B|embedding_A)", name) else not re.search("lora_(A|embedding_B)", name)
        for name, weight in weights.items()
    )
    if not changes_model:
        return
    if isinstance(adapter, LoraConfig):
        adapter.init_lora_weights = True
    # The copy's random start is written over, and must not change the replies that a seed gives.
    with torch.random.fork_rng([model.device] * (model.device.type != "cpu"), device_type=model.device.type):
        model.add_adapter("ref", adapter)
    for name, weight in weights.items():
        model.get_parameter(re.sub(r"\.default\b", ".ref", name)).data.copy_(weight.data)


def splits_base_weights(adapter: Any) -> bool:
    return str(getattr(adapter, "init_lora_weights", "")).lower() in _SPLITTING_INITIALISATIONS


def check_adapter(model: Any, is_own_reference: bool) -> None:
    """Refuses an adapter that would be saved or measured wrongly.

    Args:
        is_own_reference: Whether the reference policy is this model with its adapter switched off.
    """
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
    if splits_base_weights(model.peft_config.get("ref")):
        raise InputError(f"Continuing a {start} adapter needs TRL 1.21. Earlier ones change the base model again.")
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
    """Saving turns sets and tuples into lists, in any order, and PEFT may repeat an entry."""
    return sorted({str(_comparable(item)) for item in value}) if isinstance(value, set | list | tuple) else value
