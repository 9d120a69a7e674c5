"""Our own state in a checkpoint."""

import json
import logging
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..records import check_version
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

    def _save_own_state(self, checkpoint: Path) -> None:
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
        check_version(version, STATE_VERSION, file)
        if set(names) != set(self.stakeholder_names):
            raise ValueError(f"{checkpoint} was trained for {names}, not for {self.stakeholder_names}.")
        own = self._resumable_state()
        if version == 1:
            state |= {name: np.zeros_like(own[name]) for name in own if name.partition("/")[0] in _SINCE_VERSION_2}
        if state.keys() != own.keys():
            raise ValueError(f"{checkpoint} is not from a {self._name} run with these rewards.")
        return state, names
