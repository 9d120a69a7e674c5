"""The part of a recipe that says how each stakeholder scores replies."""

import pkgutil
import runpy
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checks import check_keys
from ..rewards import Classifier, Principle
from ..rewards.sources import stakeholders_with_rewards
from ..stakeholder import Stakeholder
from .data_options import DataOptions

_KINDS = {"reward": ["label", "style"], "principle": ["judge"], "function": [], "median": []}
_CLAIMS = ("entitlement", "min_gain")


@dataclass
class RewardOptions(DataOptions):
    """`DataOptions` whose stakeholders have rewards. `help.toml` explains each option."""

    reward_model: str | None = field(
        default=None, metadata={"aliases": ["--reward_model_name_or_path", "--reward_model_path"]}
    )

    def rewarded_stakeholders(self, reward_weights: list[float] | None) -> list[Stakeholder]:
        return stakeholders_with_rewards(self.listed_stakeholders(), self.reward_model, reward_weights, None)

    def stakeholder(self, name: str, settings: Any) -> Stakeholder:
        """`settings` is an entitlement, or a mapping that also names the reward."""
        if not isinstance(settings, dict):
            return super().stakeholder(name, settings)
        reward = _reward(name, settings, [*_CLAIMS, "cost"])
        claims = super().stakeholder(name, {key: settings[key] for key in _CLAIMS if key in settings})
        return replace(claims, reward=reward, cost=settings.get("cost", False))


def _reward(name: str, settings: dict[str, Any], other_keys: list[str]) -> Any:
    kind = next((kind for kind in _KINDS if kind in settings), None)
    check_keys(f"stakeholders.{name}", settings, [*other_keys, *([kind, *_KINDS[kind]] if kind else _KINDS)])
    if kind == "reward":
        return Classifier(settings["reward"], settings.get("label"), style=settings.get("style"))
    if kind == "principle":
        if "judge" not in settings:
            raise ValueError(f"The `principle` of {name!r} needs a `judge`: an instruction-tuned model.")
        return Principle(settings["principle"], settings["judge"])
    if kind == "median":
        if not isinstance(settings["median"], list):
            raise ValueError(f"The `median` of {name!r} must be a list of rewards, got {settings['median']!r}.")
        return [_reward(name, one if isinstance(one, dict) else {"reward": one}, []) for one in settings["median"]]
    return _find_function(settings["function"]) if kind else None


def _find_function(address: str) -> Any:
    file, _, name = address.rpartition(":")
    try:
        if not file.endswith(".py"):
            return pkgutil.resolve_name(address)
        # As for a script, so that it can import the modules beside it.
        sys.path.append(str(Path(file).resolve().parent))
        return runpy.run_path(file)[name]
    except (ImportError, AttributeError, KeyError, SyntaxError) as error:
        cause = f"the file has no `{name}`" if error.args == (name,) else repr(error)
        raise ValueError(
            f"The `function` {address!r}, as `file.py:name` or `module:name`, does not load: {cause}."
        ) from error
