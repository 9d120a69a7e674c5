"""The saved models that reward training can continue: any classifier, or a language model's adapter."""

from typing import Any

from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from ...checks import InputError
from ...forward.loading import file_options
from ...rewards.heads import head_layers, is_in_head
from ...rewards.loading import load_classifier, load_classifier_base
from .heads import saving_new_layers


def load_for_reward_training(name: str, is_trainable: bool, **loading: Any) -> Any:
    """The adapter `name` on a classifier. A language model's, as from SFT, gets a head that starts at 0."""
    saved = load_peft_weights(name, device="cpu", **file_options(loading))
    if any(map(is_in_head, saved)):
        return load_classifier(name, is_trainable, **loading)
    adapter = PeftConfig.from_pretrained(name, **file_options(loading))
    # A classifier has no use for the language model's output layer.
    saved = {key: weight for key, weight in saved.items() if "lm_head" not in key.split(".")}
    adapter.task_type, adapter.inference_mode = None, False
    base, _ = load_classifier_base(name, adapter, ["LABEL_0"], **loading)
    for weight in head_layers(base)[-1].parameters():
        weight.data.zero_()
    model = get_peft_model(base, saving_new_layers(adapter), revision=adapter.revision)
    own = get_peft_model_state_dict(model)
    if misfits := sorted(saved.keys() ^ {key for key in own if not is_in_head(key)}):
        raise InputError(f"The adapter {name} does not fit its base model as a classifier, at {misfits[:3]}.")
    set_peft_model_state_dict(model, own | saved)
    return model
