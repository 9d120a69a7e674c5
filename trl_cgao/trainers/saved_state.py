"""`cgao_state.safetensors`: what a checkpoint holds beyond the model and the optimizer."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..checks import InputError
from ..names import clean_name
from ..negotiation.running_mean import State
from ..records import check_version

logger = logging.getLogger(__name__)

STATE_FILE = "cgao_state.safetensors"
STATE_VERSION = 5
# The arrays that versions 1 to 3 have under other names.
_RENAMED = {
    "clues": "signal_statistics",
    "debts": "min_gain_debts",
    "shortfall_integrals": "min_gain_debts",
    "tastes": "meter/preference_directions",
}
# The arrays whose names start so came with these versions. From an earlier checkpoint, they start from 0.
_ADDED_IN_VERSION = {
    2: ("samples", "signal_", "min_gain_", "recent_", "meter/", "noise/", "known_pairs/"),
    4: (
        *("variances", "total_gains", "total_variances", "shared_variance", "has_changed"),
        *("trends", "debts", "binned_products"),
    ),
    5: ("raw/", "reference/meter/", "reference/anchors/"),
}
# DPO measures gradients only for some weightings, and PPO has a single critic under `pooled`.
_SHAPED_BY_THE_WEIGHTING = {"gradients", "value_heads/bias"}
# These are in the rewards' own units.
_MEASURED_WITH_THE_REWARDS = ("reference/", "median/", "raw/")


class Stateful(Protocol):
    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass
class SavedState:
    """The objects that a trainer needs back on resuming, each under the prefix of its arrays' names.

    The negotiator, or a reward model's scales, has the empty prefix.
    """

    parts: dict[str, Stateful]

    def arrays(self) -> State:
        return {prefix + name: own for prefix, part in self.parts.items() for name, own in part.state_dict().items()}

    def restore(self, arrays: State, skip: tuple[str, ...] = ()) -> None:
        for prefix, part in self.parts.items():
            kept = {name: own for name, own in part.state_dict().items() if (prefix + name).startswith(skip)}
            part.load_state_dict({name: arrays[prefix + name] for name in part.state_dict()} | kept)

    def save(self, checkpoint: Path, names: list[str]) -> None:
        arrays = {name: np.ascontiguousarray(value) for name, value in self.arrays().items()}
        metadata = {"format_version": str(STATE_VERSION), "stakeholders": json.dumps(names)}
        save_file(arrays, checkpoint / STATE_FILE, metadata)

    def check(self, checkpoint: str, names: list[str]) -> list[str]:
        """Refuse the checkpoint of another kind of run. Returns the stakeholders' `names` in its order."""
        if not Path(checkpoint, STATE_FILE).exists():
            return names
        arrays, saved_names = self._read(checkpoint)
        if set(saved_names) != set(names):
            raise InputError(f"{checkpoint} was trained for {saved_names}, not for {names}.")
        expected = self.arrays()
        if arrays.keys() != expected.keys():
            raise InputError(f"{checkpoint} is not from a run of this trainer with these rewards.")
        if any(arrays[name].shape != expected[name].shape for name in _SHAPED_BY_THE_WEIGHTING & arrays.keys()):
            raise InputError(
                f"{checkpoint} was trained with another `weighting`, whose statistics this one cannot continue. In "
                "DPO, both or neither must have `needs_agreement`. In PPO, both or neither must be `pooled`."
            )
        return saved_names

    def load(self, checkpoint: str, rewards_changed: bool) -> None:
        """If the rewards have changed, the reference's are left to be measured afresh."""
        if Path(checkpoint, STATE_FILE).exists():
            self.restore(self._read(checkpoint)[0], skip=_MEASURED_WITH_THE_REWARDS if rewards_changed else ())
        else:
            logger.warning("%s has no %s, so the stakeholders' statistics start afresh.", checkpoint, STATE_FILE)

    def _read(self, checkpoint: str) -> tuple[State, list[str]]:
        """The arrays as this version names them, and the stakeholders' names."""
        with safe_open(file := Path(checkpoint, STATE_FILE), "numpy") as saved:
            version, names = int(saved.metadata()["format_version"]), json.loads(saved.metadata()["stakeholders"])
            check_version(version, STATE_VERSION, file)
            arrays = saved.get_tensors()
        if version < STATE_VERSION:
            added = tuple(name for since, own in _ADDED_IN_VERSION.items() if since > version for name in own)
            zeros = {name: np.zeros_like(own) for name, own in self.arrays().items() if name.startswith(added)}
            renamed = _RENAMED if version < 4 else {}
            arrays = zeros | {renamed.get(name, name): own for name, own in arrays.items()}
        return arrays, list(map(clean_name, names))
