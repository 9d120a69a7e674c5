"""A batch of B pairs is 2B padded sequences, the chosen replies first, with TRL's entries and our `LABELS`."""

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from torch import Tensor

from ...forward import Packing
from ..distributed import sum_over_processes
from .labels import LABELS, LOSS_INPUTS, PROMPT_HASH, check_all_have_rows, count_labels

Batch = dict[str, Tensor]

_PRIME = 2**24 - 3


def model_inputs(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name not in LOSS_INPUTS}


def is_text(batch: Batch) -> bool:
    return model_inputs(batch).keys() == {"input_ids", "attention_mask"}


def pack_pairs(input_ids: Tensor, keep: Tensor) -> Packing:
    """One row without padding, in which the two replies of a pair share their prompt."""
    size = len(input_ids) // 2
    return Packing.from_padded(input_ids, keep, [(pair, pair + size) for pair in range(size)])


def by_pair(scores: Tensor, inputs: Batch) -> Tensor:
    """(B, 2, T) from the model's (2B, ·) scores of tokens. Prompt tuning puts virtual tokens before the real ones."""
    return torch.stack(scores[:, 1 - inputs["input_ids"].size(1) :].chunk(2), dim=1)


def prompt_codes(inputs: Batch) -> Tensor:
    """(B, 1) numbers that are equal for equal prompts, and small enough for float32."""
    ids, in_prompt = inputs["input_ids"], inputs["attention_mask"] * (1 - inputs["completion_mask"])
    # Squared twice, since a sum of mere squares is equal for many prompts that differ in two digits.
    terms = ((ids * 1_000_003 + in_prompt.cumsum(dim=1) * 40_503) % _PRIME) ** 2 % _PRIME
    return ((terms**2 % _PRIME * in_prompt).sum(dim=1, keepdim=True) % _PRIME).chunk(2)[0]


def streamed_prompts(batches: list[Batch]) -> set[int]:
    """The hashes of the prompts in all processes' batches, if they come from a stream."""
    return {key for batch in batches if PROMPT_HASH in batch for key in gather_object(batch[PROMPT_HASH].tolist())}


class LabelCounts:
    """Makes a stakeholder count by its weight, and not by its number of rows.

    A count is (1 + n,): the number of pairs, and then each stakeholder's number of labels.
    """

    def __init__(self, dataset: Dataset | IterableDataset, names: list[str]) -> None:
        self._is_streamed = not isinstance(dataset, Dataset)
        # In the whole data set, or in a stream so far.
        self._totals = torch.zeros(1 + len(names), dtype=torch.double)
        if not self._is_streamed:
            check_all_have_rows(counts := count_labels(dataset, "train_dataset", names), names)
            self._totals += torch.tensor([len(dataset), *(counts[name] for name in names)])

    def count_step(self, batches: list[Batch], accelerator: Accelerator) -> Tensor | None:
        """The count of a whole optimizer step, as a mean over the processes, since DDP averages their gradients."""
        if not batches:
            return None
        counts = sum_over_processes(_count(torch.cat([batch[LABELS] for batch in batches])), accelerator).double()
        if self._is_streamed:
            self._totals += counts
        return counts / accelerator.num_processes

    def weigh(
        self, weights: np.ndarray, labels: Tensor, losses: Tensor, counts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What one label of each stakeholder weighs in the gradient, and this batch's part of the loss to log.

        A label weighs its stakeholder's weight over the number of labels that it has in an average step. Dividing by
        its number in this step would slight a stakeholder that is often absent. The logged loss is the step's weighted
        mean, which does not jump with the mix of rows.

        Args:
            weights: (n,) the stakeholders' weights.
            labels: (B, n), with NaN for no opinion.
            losses: (B, n), with 0 where there is no label.
            counts: What `count_step` gave for this step, or None outside of training.
        """
        counts = _count(labels).double() if counts is None else counts
        totals = self._totals if self._totals[0] else counts
        expected = counts[0] * totals[1:] / totals[0]
        per_label = torch.where(expected > 0, torch.from_numpy(weights) / expected, 0)
        return per_label, (losses.detach().cpu().double() @ per_label).sum() / (counts[1:] @ per_label).clamp(min=1e-30)


def loss_logged_as(objective: Tensor, value: Tensor) -> Tensor:
    """A loss that has the gradient of `objective`, and is logged as `value`."""
    return value.to(objective) + (objective - objective.detach())


def _count(labels: Tensor) -> Tensor:
    return torch.nn.functional.pad(~labels.isnan(), (1, 0), value=True).sum(dim=0).cpu()
