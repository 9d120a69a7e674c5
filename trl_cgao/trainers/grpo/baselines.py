"""Sampling the reference policy: once before training, and once for each held-out prompt.

The replies come from the trainer's own generation, so they have its tools, environments, `rollout_func` or vLLM.
"""

import hashlib
import json
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched, cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset

from ...compat.grpo import Rows
from ...data.rows import fingerprint
from ...rewards.reference import ReferenceRewards
from ..distributed import own_part

if TYPE_CHECKING:
    from .trainer import CGAOGRPOTrainer

logger = logging.getLogger(__name__)

# The baseline of a run takes at most this part of the run's own rollouts, and at most so many rollouts and prompts.
_EXTRA_PART, _MOST_ROLLOUTS, _MOST_PROMPTS = 0.1, 64, 512


class HeldOutBatch(NamedTuple):
    """This process's `rows`, and the `keys` and `rewards` of all processes."""

    rows: Rows
    keys: list[int]
    rewards: np.ndarray


def keys_of(rows: Rows) -> list[int]:
    """For the rows of all processes, numbers that stand for them in every process and run."""
    return gather_object([_stable_hash(row) for row in rows])


def told_apart(keys: list[int], batch: int, group_size: int) -> list[int]:
    """Keys that differ between the groups of an evaluation. An environment may give equal rows different tasks."""
    return [_stable_hash([key, batch, index // group_size]) for index, key in enumerate(keys)]


def sample_training_baseline(trainer: CGAOGRPOTrainer, keys: list[int], rewards: np.ndarray) -> None:
    """Fill the meter's empty reference. `keys` and `rewards` are those of the rollout that was just sampled."""
    args, group_size, reference = trainer.args, trainer.num_generations, trainer.meter.reference
    prompts = args.generation_batch_size // group_size
    micro_batches = trainer.state.max_steps * args.gradient_accumulation_steps
    affordable = int(_EXTRA_PART * micro_batches / (args.steps_per_generation * args.num_iterations))
    count = min(affordable // _repeats(group_size), _MOST_ROLLOUTS, _MOST_PROMPTS // prompts)
    if trainer.state.global_step == 0:
        # The policy is still the reference.
        reference.add(keys, rewards)
    else:
        # A run was resumed with other rewards.
        count = max(1, count)
    if count:
        logger.info("Sampling the reference policy on %d prompts, as the baseline of the gains.", count * prompts)
        batches = (
            own_part([row for row in batch for _ in range(group_size)], trainer.accelerator)
            for batch in batched(_some_rows(trainer.train_dataset, count * prompts, args.seed), prompts, strict=True)
        )
        _sample(trainer, reference, ((rows, keys_of(rows)) for rows in batches), group_size)


def sample_held_out_baseline(
    trainer: CGAOGRPOTrainer, reference: ReferenceRewards, batches: list[HeldOutBatch]
) -> None:
    """Give `reference` as many replies to each prompt as the policy has in `batches`, unless it has them already."""
    replies = Counter(key for batch in batches for key in batch.keys)
    wanted = [
        (batch.rows, batch.keys)
        for batch in batches
        if any(reference.replies_to(key) < replies[key] for key in batch.keys)
    ]
    if wanted:
        _sample(trainer, reference, wanted, trainer.num_generations_eval)


def _sample(
    trainer: CGAOGRPOTrainer, reference: ReferenceRewards, batches: Iterable[tuple[Rows, list[int]]], group_size: int
) -> None:
    seed = _stable_hash([trainer.args.seed, trainer.accelerator.process_index, reference.prompts])
    with _seeded(seed, trainer.accelerator.device), trainer.starting_weights.restored(), trainer.off_record(group_size):
        for rows, keys in batches:
            for _ in range(_repeats(group_size)):
                reference.add(keys, trainer.reward_signs * trainer.generate_and_score(rows).rewards)


def _repeats(group_size: int) -> int:
    """A reward's spread within a prompt takes two replies."""
    return math.ceil(2 / group_size)


def _some_rows(dataset: Any, count: int, seed: int) -> Iterator[dict[str, Any]]:
    if isinstance(dataset, Dataset):
        # A mixture of tasks is often sorted by task.
        dataset = dataset.select(np.random.default_rng(seed).permutation(len(dataset))[:count])
    return islice(cycle(dataset), count)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves the random state of training as it was, so that one seed gives TRL's replies."""
    with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
        torch.manual_seed(seed)
        yield


def _stable_hash(value: Any) -> int:
    text = json.dumps(value, sort_keys=True, default=fingerprint)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
