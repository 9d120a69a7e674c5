"""Rewards that change with the training step. A change of the reward must not pass for a gain or a loss."""

from dataclasses import replace
from typing import Any

import numpy as np
from transformers import TrainerState


class WatchedState(TrainerState):
    """A trainer's state that notes whether a reward looks at it. `of` makes one."""

    was_read = False

    @classmethod
    def of(cls, state: TrainerState) -> WatchedState:
        watched = cls.__new__(cls)
        watched.__dict__ = dict(vars(state))
        return watched

    def __getattribute__(self, name: str) -> Any:
        if name in ("global_step", "epoch", "num_input_tokens_seen"):
            self.was_read = True
        return super().__getattribute__(name)


class Anchors:
    """For each reward, the moment of training at which its baseline was scored. Its gain is scored as of then too."""

    def __init__(self, n: int) -> None:
        self._moments = np.zeros((n, 3))

    def move(self, which: np.ndarray, state: TrainerState) -> None:
        self._moments[which] = state.global_step, state.epoch or 0, state.num_input_tokens_seen

    def state_of(self, index: int, now: TrainerState) -> TrainerState:
        step, epoch, tokens = self._moments[index].tolist()
        return replace(now, global_step=int(step), epoch=epoch, num_input_tokens_seen=int(tokens))

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"moments": self._moments}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._moments = state["moments"]
