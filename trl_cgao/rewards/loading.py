"""Loading a sequence classifier, whole or as an adapter, with the right number of outputs."""

from dataclasses import asdict
from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils import cached_file
from trl.trainer.reward_trainer import suppress_seqcls_warning

from ..forward import is_adapter
from .heads import HEAD_NAMES, Heads


def load_classifier(name: str, is_trainable: bool = False, **loading: Any) -> Any:
    """The classifier in a folder or on the hub. `loading` goes to `from_pretrained`."""
    heads = Heads.load(name)
    if not is_adapter(name):
        model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **loading)
        untrained = report["missing_keys"]
    else:
        adapter = PeftConfig.from_pretrained(name)
        labels = heads.names if heads else [f"LABEL_{index}" for index in range(_outputs_of_adapter(name))]
        with suppress_seqcls_warning():
            base, report = AutoModelForSequenceClassification.from_pretrained(
                adapter.base_model_name_or_path,
                id2label=dict(enumerate(labels)),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **loading,
            )
        untrained = [
            key for key in report["missing_keys"] if not set(adapter.modules_to_save or ()) & set(key.split("."))
        ]
        # A chat template can have added tokens.
        tokens = len(load_tokenizer(name, base, trust_remote_code=loading.get("trust_remote_code", False)))
        if tokens > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(tokens, mean_resizing=False)
        model = PeftModel.from_pretrained(base, name, is_trainable=is_trainable)
    if untrained:
        raise ValueError(f"{name} is not a trained classifier: it lacks {sorted(untrained)[:3]}.")
    if heads:
        model.config.cgao_heads = asdict(heads)
    return model


def load_tokenizer(name: str, model: Any, **loading: Any) -> Any:
    """The tokenizer saved with an adapter, or else that of its base model."""
    saved = cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False)
    return AutoTokenizer.from_pretrained(name if saved else model.config.name_or_path, **loading)


def _outputs_of_adapter(name: str) -> int:
    weights = load_peft_weights(name, device="cpu")
    if not (sizes := [len(value) for key, value in weights.items() if HEAD_NAMES & set(key.split("."))]):
        raise ValueError(f"{name} is not a trained classifier: the adapter has no output layer.")
    return min(sizes)
