"""From whatever a user gives as a reward to stakeholders, and from those to TRL's reward functions."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from peft import PeftConfig
from torch import Tensor, nn
from trl.trainer.utils import get_callable_name

from ..data.rows import TEMPLATE_COLUMNS
from ..forward import is_adapter, rounds_too_coarsely, share_frozen_weights
from ..forward.loading import file_options
from ..names import clean_name
from ..stakeholder import Stakeholder, Stakeholders, as_stakeholders
from .conditions import check_conditions
from .heads import Heads
from .median import Median
from .principle import Judge, Principle
from .reward_model import Classifier, RewardModel

logger = logging.getLogger(__name__)

_POLICY_ONLY = ("revision", "subfolder", "attn_implementation", "device_map")


def stakeholders_with_rewards(
    stakeholders: Stakeholders | None,
    rewards: Any,
    weights: Sequence[float] | None,
    tokenizers: Any,
    of_environments: Sequence[Stakeholder] = (),
) -> list[Stakeholder]:
    """Join `stakeholders` with TRL's `reward_funcs`, `reward_weights`, `reward_processing_classes` and environments."""
    given = [*_from_trl(_listed(rewards), weights, tokenizers), *of_environments]
    if stakeholders is None:
        if not given:
            raise ValueError("There is no reward. Give `stakeholders` with a `reward` each, or `reward_funcs`.")
        return as_stakeholders(given)
    if weights is not None:
        raise ValueError("Give entitlements either in `stakeholders` or as `reward_weights`, not both.")
    joined, from_trl = [], {stakeholder.name: stakeholder for stakeholder in given}
    for stakeholder in as_stakeholders(stakeholders):
        if stakeholder.reward is None and stakeholder.name not in from_trl:
            raise ValueError(f"The stakeholder {stakeholder.name!r} has no `reward`. Those given are {list(from_trl)}.")
        reward = from_trl.pop(stakeholder.name).reward if stakeholder.reward is None else stakeholder.reward
        joined.append(replace(stakeholder, reward=reward))
    if from_trl:
        raise ValueError(f"The rewards {list(from_trl)} are not among `stakeholders`. List them, with 0 to only watch.")
    check_conditions(joined)
    return joined


class RewardSources:
    """Makes reward functions. A model that several stakeholders use is loaded once and scores each reply once.

    Args:
        loading: The policy's arguments to `from_pretrained`. As in TRL, models given by name are loaded alike.

    Attributes:
        eos_token_ids: The tokens that end the policy's replies.
        template_options: The policy's options for chat templates, which reward models get too, as in TRL.
        quantized_bases: For a base model's name, the quantisation with which to load an adapter on it.
    """

    def __init__(self, device: Any, loading: dict[str, Any]) -> None:
        self.eos_token_ids: Sequence[int] = ()
        self.template_options: dict[str, Any] = {}
        self.quantized_bases: dict[str, Any] = {}
        self.medians: dict[str, Median] = {}
        self._device = device
        self._loading = {name: value for name, value in loading.items() if name not in _POLICY_ONLY}
        self._loaded: dict[_Source, Any] = {}
        self._latest: dict[_Source, tuple[list, Tensor]] = {}

    def function_for(self, stakeholder: Stakeholder) -> Callable:
        name, reward = stakeholder.name, stakeholder.reward
        if not isinstance(reward, list | tuple):
            return self._function(name, reward)
        if not reward:
            raise ValueError(f"The list of rewards of {name!r} is empty.")
        self.medians[name] = Median(name, [self._function(name, member) for member in reward])
        return self.medians[name]

    def place_models(self, beside: nn.Module | None = None) -> None:
        """Move the models to the device. Those loaded here keep no copy of the frozen weights of `beside`."""
        for source, scorer in self._loaded.items():
            if beside is not None and source.name:
                share_frozen_weights(scorer.model, beside)
            self._move(scorer.model)
            if source.name and not _is_quantized(scorer.model) and rounds_too_coarsely(scorer.model, scorer.tokenizer):
                logger.warning(
                    "Half precision rounds the scores of %s too coarsely, so it runs in float32.", source.name
                )
                self._loaded[source] = source.load(self._loading | {"dtype": "float32"})
                self._move(self._loaded[source].model)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {name: median.calibration for name, median in self.medians.items()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        for name, median in self.medians.items():
            median.calibration[:] = state[name]

    def _move(self, model: Any) -> None:
        if not (getattr(model, "hf_device_map", None) or _is_quantized(model)):
            model.to(self._device)

    def _function(self, name: str, reward: Any) -> Callable:
        if isinstance(reward, Principle):
            source = self._load(Judge, reward.judge, reward.tokenizer)
            return partial(self._judge, source, reward.text)
        if _is_model(reward):
            reward = Classifier(reward)
        if isinstance(reward, Classifier):
            if isinstance(reward.model, RewardModel) and reward.style:
                raise ValueError(f"Give the `style` of {name!r} to its `RewardModel`, which has been made already.")
            source = self._load(RewardModel, reward.model, reward.tokenizer, reward.style)
            output = _output_index(self._loaded[source].labels, reward.label, name)
            return lambda **batch: self._scores(source, **batch)[:, output].tolist()
        if not callable(reward):
            raise ValueError(f"The `reward` of {name!r} must be a name, a model or a function, got {reward!r}.")
        return reward

    def _load(self, kind: type, model: Any, *options: Any) -> _Source:
        source = _Source(kind, os.fspath(model) if isinstance(model, os.PathLike) else model, options)
        if source not in self._loaded:
            self._loaded[source] = model if isinstance(model, kind) else source.load(self._loading_of(source.name))
        return source

    def _loading_of(self, name: str | None) -> dict[str, Any]:
        if name is None:
            return self._loading
        if not is_adapter(name, **self._loading):
            # Small updates to whole weights would vanish in a narrower type than they were trained in.
            as_saved = Heads.load(name, **self._loading) and "float32" not in str(self._loading["dtype"])
            return self._loading | ({"dtype": "auto"} if as_saved else {})
        base = PeftConfig.from_pretrained(name, **file_options(self._loading)).base_model_name_or_path
        if base not in self.quantized_bases:
            return self._loading
        return self._loading | {"quantization_config": self.quantized_bases[base], "device_map": {"": self._device}}

    def _judge(self, source: _Source, principle: str, prompts: list, completions: list, **_: Any) -> list[float]:
        return self._loaded[source].score(principle, prompts, completions).tolist()

    def _scores(self, source: _Source, prompts: list, completions: list, completion_ids: list, **more: Any) -> Tensor:
        if source not in self._latest or self._latest[source][0] is not completions:
            model = self._loaded[source]
            model.input.template_options = self.template_options
            # A head that has only ever been read at an EOS gives an arbitrary offset anywhere else.
            tell = model.heads is not None and model.heads.knows_unfinished
            ended = [bool(ids) and ids[-1] in self.eos_token_ids for ids in completion_ids] if tell else None
            rows = [{key: more[key][row] for key in TEMPLATE_COLUMNS if key in more} for row in range(len(prompts))]
            self._latest[source] = completions, model.score(prompts, completions, ended, rows)
        return self._latest[source][1]


class _Source(NamedTuple):
    """A `RewardModel` or a `Judge`, by the arguments that make it."""

    kind: type
    model: Any
    options: tuple

    @property
    def name(self) -> str | None:
        return self.model if isinstance(self.model, str) else None

    def load(self, loading: dict[str, Any]) -> Any:
        return self.kind(self.model, *self.options, **loading)


def _is_quantized(model: Any) -> bool:
    return getattr(model, "is_quantized", False)


def _from_trl(rewards: list, weights: Sequence[float] | None, tokenizers: Any) -> list[Stakeholder]:
    for name, given in {"reward_weights": weights, "reward_processing_classes": tokenizers}.items():
        if given is not None and len(_listed(given)) != len(rewards):
            raise ValueError(f"`{name}` must have one entry for each of the {len(rewards)} rewards.")
    stakeholders: list[Stakeholder] = []
    for i, reward in enumerate(rewards):
        weight, tokenizer = 1.0 if weights is None else weights[i], tokenizers and _listed(tokenizers)[i]
        if not math.isfinite(weight):
            raise ValueError(f"`reward_weights` must be finite, got {weight}.")
        if _is_model(reward):
            labels = _head_names(reward)
            parts = [(label, Classifier(reward, label, tokenizer)) for label in labels]
            parts = parts or [(_name_of(reward), Classifier(reward, None, tokenizer))]
        else:
            parts = [(_name_of(reward), reward)]
        for name, part in parts:
            # Two adapters on one base model, or two lambdas, would otherwise share their logs.
            taken = {stakeholder.name for stakeholder in stakeholders}
            name = next(x for x in [name, *(f"{name}_{k}" for k in range(2, len(taken) + 2))] if x not in taken)
            stakeholders.append(Stakeholder(name, abs(weight), part, cost=weight < 0))
    return stakeholders


def _listed(value: Any) -> list:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, str | os.PathLike | nn.Module | RewardModel)


def _head_names(model: Any) -> list[str]:
    """The stakeholders of a model from `CGAORewardTrainer`, or none."""
    if isinstance(model, nn.Module):
        return getattr(model.config, "cgao_heads", {}).get("names", [])
    heads = model.heads if isinstance(model, RewardModel) else Heads.load(os.fspath(model))
    return heads.names if heads else []


def _name_of(reward: Any) -> str:
    if isinstance(reward, Principle):
        return "principle"
    if isinstance(reward, Classifier | RewardModel):
        return label if isinstance(label := getattr(reward, "label", None), str) else _name_of(reward.model)
    if _is_model(reward):
        return PurePath(getattr(reward, "name_or_path", reward)).name or "reward_model"
    return get_callable_name(reward)


def _output_index(labels: list[str], label: str | int | None, name: str) -> int:
    if label is None and len(labels) == 1:
        return 0
    wanted, cleaned = name if label is None else label, list(map(clean_name, labels))
    if isinstance(wanted, str) and clean_name(wanted) in cleaned:
        return cleaned.index(clean_name(wanted))
    if isinstance(wanted, int) and 0 <= wanted < len(labels):
        return wanted
    raise ValueError(f"The reward of {name!r} has no output {wanted!r}. Choose a `label` from {labels}.")
