"""Each stakeholder's metrics on held-out pairs."""

from typing import NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor

from ..held_out import Metrics

_CALIBRATION_BINS = 10


class HeldOutPairs(NamedTuple):
    """Each is (pairs, n) for all stakeholders, or (pairs,) for one.

    Attributes:
        labels: The stakeholder's probability that `chosen` is better, or NaN for no opinion.
        margins: The model's log-odds that `chosen` is better.
        losses: The loss under that label.
        prompts: Numbers that are equal for equal prompts.
    """

    labels: Tensor
    margins: Tensor
    losses: Tensor
    prompts: Tensor

    def gathered(self, accelerator: Accelerator) -> HeldOutPairs:
        """Those of all processes. A part that is the same for all stakeholders may be (pairs, 1)."""
        parts = [part.detach().to(self.labels).expand_as(self.labels).contiguous() for part in self]
        return HeldOutPairs(*accelerator.gather_for_metrics(parts))


def by_stakeholder(batches: list[HeldOutPairs]) -> list[HeldOutPairs]:
    """Each stakeholder's pairs, without those on which it has no opinion."""
    parts = torch.stack([torch.cat(part) for part in zip(*batches, strict=True)]).cpu().double()
    return [HeldOutPairs(*own[:, ~own[0].isnan()]) for own in parts.unbind(dim=2)]


def pair_metrics(pairs: HeldOutPairs) -> Metrics:
    is_decided = pairs.labels != 0.5
    metrics = {"loss": pairs.losses.mean().item(), "pairs": len(is_decided), "ties": int((~is_decided).sum())}
    if is_decided.any():
        # A margin of exactly 0, as before training, is half right.
        metrics["accuracy"] = (torch.sign((pairs.labels - 0.5) * pairs.margins)[is_decided].mean().item() + 1) / 2
    return metrics


def calibration_error(pairs: HeldOutPairs) -> float:
    """The expected calibration error: how far the model's confidence is from its accuracy, in bins of confidence."""
    confidence = pairs.margins.abs().sigmoid()
    is_right = torch.where(pairs.margins >= 0, pairs.labels, 1 - pairs.labels)
    bins = ((2 * confidence - 1) * _CALIBRATION_BINS).long().clamp(max=_CALIBRATION_BINS - 1)
    return torch.bincount(bins, weights=confidence - is_right).abs().sum().item() / len(bins)
