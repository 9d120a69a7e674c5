"""Loading a sequence classifier, whole or as an adapter, with all its outputs and their full precision."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peft import PeftConfig, load_peft_weights
from safetensors import safe_open
from transformers import AutoModelForSequenceClassification
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from trl.trainer.reward_trainer import suppress_seqcls_warning

from ..checks import InputError
from ..compat.models import find_file
from ..forward.loading import add_saved_adapter, check_none_missing, file_options, is_adapter, load_base, load_whole
from .heads import Heads, head_layers, is_in_head


def load_classifier(name: str, is_trainable: bool = False, **loading: Any) -> Any:
    """The classifier in a folder or on the hub. `loading` goes to `from_pretrained`.

    Whatever the `dtype`, the output layers are in float32, since rounding them would hide small differences in reward.
    """
    heads = Heads.load(name, **loading)
    if is_adapter(name, **loading):
        model = _load_adapter(name, heads, is_trainable, loading)
    else:
        model, missing = load_whole(name, AutoModelForSequenceClassification, **loading)
        check_none_missing(name, "classifier", missing)
        _cast_head_to_float32(model)
        _read_head_again(model, name, loading)
    if heads:
        model.config.cgao_heads = asdict(heads)
    return model


def load_classifier_base(name: str, adapter: Any, labels: list[str], **loading: Any) -> tuple[Any, set[str]]:
    """Load an adapter's base model as a classifier, whose output layers are still to be loaded or trained."""
    outputs = {"id2label": dict(enumerate(labels)), "ignore_mismatched_sizes": True}
    with suppress_seqcls_warning():
        return load_base(name, adapter, AutoModelForSequenceClassification, **outputs, **loading)


def _load_adapter(name: str, heads: Heads | None, is_trainable: bool, loading: dict[str, Any]) -> Any:
    adapter = PeftConfig.from_pretrained(name, **file_options(loading))
    labels = heads.names if heads else [f"LABEL_{index}" for index in range(_outputs_of_adapter(name, loading))]
    base, missing = load_classifier_base(name, adapter, labels, **loading)
    saved_whole = set(adapter.modules_to_save or ())
    check_none_missing(name, "classifier", (key for key in missing if not saved_whole & set(key.split("."))))
    _cast_head_to_float32(base)
    return add_saved_adapter(base, name, adapter, is_trainable, **loading)


def _outputs_of_adapter(name: str, loading: dict[str, Any]) -> int:
    weights = load_peft_weights(name, device="cpu", **file_options(loading))
    if not (sizes := [len(value) for key, value in weights.items() if is_in_head(key)]):
        raise InputError(f"{name} is not a trained classifier: the adapter has no output layer.")
    return min(sizes)


def _cast_head_to_float32(model: Any) -> None:
    for layer in head_layers(model):
        layer.float()


def _read_head_again(model: Any, name: str, loading: dict[str, Any]) -> None:
    """Reload the output layers from the saved files, because `from_pretrained` has rounded them to `dtype`."""

    def find(file: str) -> str | None:
        return find_file(name, file, **file_options(loading))

    index = find(SAFE_WEIGHTS_INDEX_NAME)
    files = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else {SAFE_WEIGHTS_NAME}
    own = {key: weight for key, weight in model.named_parameters() if is_in_head(key) and weight.is_floating_point()}
    for file in filter(None, map(find, files)):
        with safe_open(file, "pt") as saved:
            for key in own.keys() & saved.keys():
                own[key].data.copy_(saved.get_tensor(key))
