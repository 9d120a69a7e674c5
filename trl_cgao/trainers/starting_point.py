"""The model that a trainer starts from. TRL loads only whole models by name, so a saved adapter is loaded here."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from peft import PeftConfig

from ..checks import InputError
from ..forward import is_adapter, load_language_model, load_tokenizer
from ..forward.loading import file_options


@dataclass
class StartingPoint:
    """The arguments of TRL's trainer that say which model to train, and the `name` that it was given by, if any."""

    model: Any
    args: Any
    processing_class: Any
    peft_config: Any
    quantization_config: Any
    name: str = ""

    def load_adapter(self, load: Callable = load_language_model) -> StartingPoint:
        """If `model` names an adapter, load it so that it is trained further."""
        if not isinstance(self.model, str | os.PathLike):
            return self
        self.model = self.name = name = os.fspath(self.model)
        if not is_adapter(name, **(loading := loading_options(self.args))):
            if loading.get("subfolder"):
                raise InputError(
                    "A saved run cannot name its model's `subfolder`. Give the subfolder's own path instead."
                )
            return self
        if self.peft_config is not None:
            raise InputError(f"{name} is an adapter, which is trained further as it is. Leave out `peft_config`.")
        if PeftConfig.from_pretrained(name, **file_options(loading)).is_prompt_learning:
            raise InputError(f"{name} is a learned prompt, which PEFT cannot train further.")
        self.load(load, is_trainable=True)
        return self

    def load(self, load: Callable, is_trainable: bool) -> None:
        """Replace the model's name with what `load` makes of it, under the options with which TRL would load it."""
        loading = loading_options(self.args)
        if self.quantization_config:
            loading = {"quantization_config": self.quantization_config, "device_map": {"": self.args.device}} | loading
        self.model = load(self.name, is_trainable=is_trainable, **{"dtype": "float32"} | loading)
        self.processing_class = self.processing_class or load_tokenizer(self.name, **loading)
        # Both have been applied, and TRL would warn that they go unused.
        self.args, self.quantization_config = copy.copy(self.args), None
        self.args.model_init_kwargs = None

    def trl_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "name"}

    def name_base_revision(self, model: Any) -> None:
        """Without it, a saved adapter would be loaded onto its base model's latest revision."""
        if revision := (self.args.model_init_kwargs or {}).get("revision"):
            for adapter in getattr(model, "peft_config", {}).values():
                adapter.revision = revision


def loading_options(args: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` with which TRL loads a model that is given by name."""
    return {"trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
