"""Scoring a trainer's replies with its stakeholders' rewards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from accelerate.utils import gather_object
from trl.extras.profiling import profiling_context

from ...compat.grpo import Rows, ScoredReplies
from ...rewards.calling import call_rewards, check_finite, reward_arguments
from ...rewards.conditions import apply_conditions
from ...rewards.schedules import Anchors, WatchedState
from ...rewards.silence import SilentRewards
from ...temporary import temporarily

if TYPE_CHECKING:
    from .trainer import CGAOGRPOTrainer

logger = logging.getLogger(__name__)


class Scorer:
    """Calls the reward `functions`, which are keyed by their stakeholders' names.

    Attributes:
        is_scheduled: (n,) which rewards looked at the training step when they were last called.
        anchors: As of which step their gains are scored.
    """

    def __init__(self, trainer: CGAOGRPOTrainer, functions: dict[str, Callable]) -> None:
        self._trainer, self.functions = trainer, functions
        self.is_scheduled, self.anchors = np.zeros(len(functions), dtype=bool), Anchors(len(functions))
        self._silent = SilentRewards(own.name for own in trainer.stakeholders if own.is_trained_for)
        self._latest = np.zeros((0, len(functions)))
        self._is_anchored, self._has_warned = False, False

    def score(self, rows: Rows, completions: list, completion_ids: list, *loggers: Callable) -> np.ndarray:
        """All processes' raw (replies, stakeholders) scores, with NaN for no opinion."""
        trainer = self._trainer
        arguments = reward_arguments(rows, completions, completion_ids, trainer.state, *loggers)
        arguments |= {} if trainer.environments is None else {"environments": trainer.environments}
        if self._is_anchored:
            rewards, columns = self._latest.copy(), np.flatnonzero(self.is_scheduled).tolist()
            states = [self.anchors.state_of(index, trainer.state) for index in columns]
            rewards[:, columns] = self._call([trainer.stakeholder_names[i] for i in columns], arguments, states)
        else:
            watched = [WatchedState.of(trainer.state) for _ in self.functions]
            rewards = self._latest = self._call(trainer.stakeholder_names, arguments, watched)
            self.is_scheduled = np.any(gather_object([[state.was_read for state in watched]]), axis=0)
            self._silent.observe(trainer.stakeholder_names, rewards)
        return apply_conditions(rewards, trainer.stakeholders)

    @contextmanager
    def anchored(self) -> Iterator[None]:
        """Inside the context, `score` takes its last replies again, and calls only the scheduled rewards."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "These rewards depend on the training step: %s. To measure their gains, each reply is scored a second "
                "time, as at the step at which the reward began to count.",
                ", ".join(np.compress(self.is_scheduled, self._trainer.stakeholder_names)),
            )
        with temporarily(self, _is_anchored=True):
            yield

    def check_for_silence(self, replies: ScoredReplies, group_size: int) -> None:
        """Stop the run if a reward never gives a score."""
        trainer, state = self._trainer, self._trainer.state
        # Other rows cannot be tried without their environments.
        if trainer.environments is not None:
            return
        # A reward may be scheduled to start late.
        at_the_end = replace(state, global_step=state.max_steps - 1, epoch=state.num_train_epochs)

        def scores_any(name: str, rows: Rows) -> bool:
            # The rows at hand have the extra fields of a `rollout_func`.
            rows = [replies.rows[0] | row for row in rows for _ in range(group_size)]
            texts, ids = (list(islice(cycle(own), len(rows))) for own in (replies.completions, replies.completion_ids))
            scores = call_rewards([name], [self.functions[name]], reward_arguments(rows, texts, ids, at_the_end))
            return any(gather_object([not np.isnan(scores).all()]))

        # A resumed run may have had scores before its checkpoint.
        self._silent.excuse(name for name, count in trainer.by_name(trainer.meter.reference.counts).items() if count)
        self._silent.check(trainer.train_dataset, state.global_step / max(1, state.max_steps), scores_any)

    def _call(self, names: list[str], arguments: dict[str, Any], states: list) -> np.ndarray:
        timed: Callable[[str], AbstractContextManager] = partial(profiling_context, self._trainer)
        own = call_rewards(names, [self.functions[name] for name in names], arguments, timed, states)
        rewards = np.concatenate(gather_object([own]))
        check_finite(rewards, names)
        return rewards
