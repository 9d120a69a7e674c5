"""The options that say how each stakeholder scores replies."""

import pkgutil
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checks import check_keys
from ..rewards import Classifier, Principle
from ..rewards.sources import stakeholders_with_rewards
from ..stakeholder import Stakeholder
from .data_options import DataOptions, with_numbers

# Each key that names a kind of reward, with the further keys that this kind accepts.
_REWARD_KINDS = {"reward": ["label", "style"], "principle": ["judge"], "function": [], "median": []}
# The keys that a stakeholder can have with or without a reward.
_COMMON_KEYS = ("entitlement", "min_gain")
_GOALS = ("at_least", "at_most")


@dataclass
class RewardOptions(DataOptions):
    """`DataOptions` whose stakeholders have rewards. `help.toml` explains each option."""

    reward_model: str | None = field(
        default=None, metadata={"aliases": ["--reward_model_name_or_path", "--reward_model_path"]}
    )

    def rewarded_stakeholders(self, reward_weights: list[float] | None) -> list[Stakeholder]:
        """Return the stakeholders, each with its own reward or with its head of `reward_model`."""
        return stakeholders_with_rewards(self.listed_stakeholders(), self.reward_model, reward_weights, None)

    def stakeholder(self, name: str, settings: Any) -> Stakeholder:
        """Build one stakeholder from an entitlement, or from a mapping that may also name its reward."""
        if not isinstance(settings, dict):
            return super().stakeholder(name, settings)
        reward = _reward(name, settings, [*_COMMON_KEYS, *_GOALS, "cost", "only_if"])
        without_reward = super().stakeholder(name, {key: settings[key] for key in _COMMON_KEYS if key in settings})
        goals = with_numbers(name, {key: settings[key] for key in _GOALS if key in settings})
        if empty := [key for key, own in goals.items() if own is None]:
            raise ValueError(f"The `{empty[0]}` of {name!r} has no value.")
        more = {key: settings[key] for key in ("cost", "only_if") if key in settings}
        return replace(without_reward, reward=reward, **goals, **more)


def _reward(name: str, settings: dict[str, Any], other_keys: list[str]) -> Any:
    """Build the reward that `settings` names, if any. Keys that are not its own or in `other_keys` are refused."""
    kind = next((kind for kind in _REWARD_KINDS if kind in settings), None)
    check_keys(
        f"stakeholders.{name}", settings, [*other_keys, *([kind, *_REWARD_KINDS[kind]] if kind else _REWARD_KINDS)]
    )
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


def _find_function(address: str) -> Callable:
    """Load the function at `file.py:name` or `module:name`."""
    file, _, name = address.rpartition(":")
    try:
        if not file.endswith(".py"):
            return pkgutil.resolve_name(address)
        # This lets the file import the modules beside it, as it could if it were run as a script.
        sys.path.append(str(Path(file).resolve().parent))
        return runpy.run_path(file)[name]
    except (ImportError, AttributeError, KeyError, SyntaxError) as error:
        cause = f"the file has no `{name}`" if error.args == (name,) else repr(error)
        raise ValueError(
            f"The `function` {address!r}, as `file.py:name` or `module:name`, does not load: {cause}."
        ) from error
