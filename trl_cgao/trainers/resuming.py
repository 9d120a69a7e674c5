"""Our own state in a checkpoint."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..checks import InputError
from ..names import clean_name
from ..records import check_version, run_of
from ..stakeholder import Stakeholder
from .careful import CarefulTrainer

logger = logging.getLogger(__name__)

STATE_FILE = "cgao_state.safetensors"
STATE_VERSION = 2
# A version 1 state lacks these sums, which then start from 0.
_SINCE_VERSION_2 = ("samples", "clues", "debts", "recent_gains", "recent_counts", "tastes", "noise", "known_pairs")


class ResumingTrainer(CarefulTrainer):
    """A part of `StakeholderTrainer`."""

    stakeholders: list[Stakeholder]

    def _resumable_state(self) -> dict[str, np.ndarray]:
        """What a checkpoint needs beyond the model and the optimizer."""
        raise NotImplementedError

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        """Continue from a `_resumable_state`."""
        raise NotImplementedError

    def _reorder(self, order: list[int]) -> None:
        """Make stakeholder `order[i]` the i-th, in all that `_resume` and the checkpoint's weights do not replace."""
        self.stakeholders = [self.stakeholders[i] for i in order]

    def follow_checkpoint(self, checkpoint: str) -> None:
        """Take on its order of stakeholders, which heads and optimizer state have too. Refuses another kind of run."""
        if saved := self._saved_state(checkpoint):
            self._reorder([self.stakeholder_names.index(name) for name in saved[1]])
        super().follow_checkpoint(checkpoint)

    def _changes_since(self, checkpoint: str) -> list[str]:
        saved, own = run_of(checkpoint) or {}, json.loads(json.dumps(self.record(), default=float))
        changed = [key for key in ("entitlements", "min_gains") if key in saved and saved[key] != own[key]]
        changed += [
            name for name, value in saved.get("options", {}).items() if own["options"].get(name, value) != value
        ]
        return list(dict.fromkeys(changed + super()._changes_since(checkpoint)))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._state_at_start: dict[str, np.ndarray] | None = None
        return super().train(*args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        """`auto_find_batch_size` starts this again when memory runs out, and the attempt must leave no trace."""
        if self._state_at_start is not None:
            self._resume(copy.deepcopy(self._state_at_start))
            self._metrics["train"].clear()
            self._total_train_tokens = 0
        elif self.args.auto_find_batch_size:
            self._state_at_start = copy.deepcopy(self._resumable_state())
        return super()._inner_training_loop(batch_size, **kwargs)

    def _load_best_model(self) -> None:
        """The state goes back with the weights: PPO's critic, a reward model's scales and the running gains."""
        super()._load_best_model()
        if saved := self._saved_state(self.state.best_model_checkpoint):
            self._resume(saved[0])

    def _save_own_state(self, checkpoint: Path) -> None:
        super()._save_own_state(checkpoint)
        metadata = {"format_version": str(STATE_VERSION), "stakeholders": json.dumps(self.stakeholder_names)}
        state = {name: np.ascontiguousarray(value) for name, value in self._resumable_state().items()}
        save_file(state, checkpoint / STATE_FILE, metadata)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if saved := self._saved_state(checkpoint):
            self._resume(saved[0])
        else:
            logger.warning("%s has no %s, so the stakeholders' statistics start afresh.", checkpoint, STATE_FILE)

    def _saved_state(self, checkpoint: str) -> tuple[dict[str, np.ndarray], list[str]] | None:
        """The state, and the names of its stakeholders."""
        if not (file := Path(checkpoint, STATE_FILE)).exists():
            return None
        with safe_open(file, "numpy") as saved:
            version, names = int(saved.metadata()["format_version"]), json.loads(saved.metadata()["stakeholders"])
            state = saved.get_tensors()
        names = list(map(clean_name, names))
        check_version(version, STATE_VERSION, file)
        if set(names) != set(self.stakeholder_names):
            raise InputError(f"{checkpoint} was trained for {names}, not for {self.stakeholder_names}.")
        own = self._resumable_state()
        if version == 1:
            state |= {name: np.zeros_like(own[name]) for name in own if name.partition("/")[0] in _SINCE_VERSION_2}
        if state.keys() != own.keys():
            raise InputError(f"{checkpoint} is not from a {self._name} run with these rewards.")
        return state, names
