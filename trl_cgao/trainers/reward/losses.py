"""The reward model's loss, as a pure function."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def bradley_terry_losses(scores: Tensor, labels: Tensor, margins: Tensor | None, centering: float | None) -> Tensor:
    """(B, n) each stakeholder's loss on each pair, and 0 where it has no opinion.

    Args:
        scores: (2B, n) each head's score, with the chosen replies first.
        labels: (B, n) the probability that the chosen reply is better, or NaN for no opinion.
        margins: (B,) by how much the reply that a stakeholder prefers should win, if the rows say.
        centering: TRL's `center_rewards_coefficient`, which keeps the scores near 0.
    """
    (chosen, rejected), targets = scores.chunk(2), labels.nan_to_num()
    required = 0 if margins is None else margins[:, None] * (2 * targets - 1)
    losses = binary_cross_entropy_with_logits(chosen - rejected - required, targets, reduction="none")
    return (losses + (centering or 0) * (chosen + rejected) ** 2) * ~labels.isnan()


def scores_of_firmest_label(scores: Tensor, labels: Tensor) -> Tensor:
    """(B, 2) for each pair, the head of the stakeholder who is surest of it, with its preferred reply first."""
    firmest = (labels - 0.5).abs().nan_to_num(-1).argmax(dim=1, keepdim=True)
    own = torch.cat([side.gather(1, firmest) for side in scores.chunk(2)], dim=1)
    return torch.where(labels.gather(1, firmest) < 0.5, own.flip(1), own)
