"""Each stakeholder's DPO loss, taken from TRL's own loss code.

TRL returns only the mean loss of a batch. But its `_compute_loss` just calls the model that it is given, so it can be
handed log-probabilities that are already computed, for any subset of pairs and in either order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer

_SCORES = ("log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
_RUNS_NO_MODEL = {"precompute_ref_logps": True, "aux_loss_enabled": False}
_NO_COLLECTIVES = SimpleNamespace(device=torch.device("cpu"), gather=Tensor.detach, gather_for_metrics=Tensor.detach)


@dataclass(frozen=True)
class ScoredPairs:
    """B pairs as 2B sequences, the chosen ones first.

    Attributes:
        batch: `input_ids`, `attention_mask` and `completion_mask`, each (2B, T).
        scores: The policy's `log_probs` and the statistics that TRL logs, each (2B, T − 1), without gradients.
        reference: (2B,) the reference policy's log-probability of each reply.
    """

    batch: dict[str, Tensor]
    scores: dict[str, Tensor]
    reference: Tensor

    @classmethod
    def of(cls, inputs: dict[str, Tensor], outputs: Any, reference: Tensor) -> "ScoredPairs":
        # Prompt tuning puts virtual tokens before the real ones.
        length = inputs["input_ids"].size(1) - 1
        return cls(
            {name: inputs[name] for name in ("input_ids", "attention_mask", "completion_mask")},
            {name: outputs[name].detach()[:, -length:] for name in _SCORES if name in outputs},
            reference,
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "ScoredPairs":
        batch, scores = ({name: change(value) for name, value in part.items()} for part in (self.batch, self.scores))
        return ScoredPairs(batch, scores, change(self.reference))

    def margins(self, ld_alpha: float | None) -> Tensor:
        """(B,) how much more than the reference the policy prefers the chosen reply, as a log-ratio."""
        log_probs = self.scores["log_probs"]
        if ld_alpha is not None:
            position = self.batch["completion_mask"][:, 1:].cumsum(dim=1)
            shorter = torch.minimum(*position[:, -1:].chunk(2)).repeat(2, 1)
            log_probs = torch.where(position > shorter, ld_alpha * log_probs, log_probs)
        return torch.sub(*(log_probs.sum(dim=1) - self.reference).chunk(2))


def pair_losses(trainer: Any, pairs: ScoredPairs, labels: Tensor, one_by_one: bool) -> tuple[Tensor, Tensor]:
    """Each stakeholder's loss on each pair, and its slopes, on the CPU.

    A label y is a vote of y for the pair as given, and of 1 − y for the pair with its replies swapped. TRL's loss runs
    once on each set of pairs with the same votes, and its mean stands for each of them.

    Args:
        labels: (B, n), with NaN for no opinion.
        one_by_one: Run it on each pair alone, so that a pair's loss does not depend on the batch that it is in.

    Returns:
        The losses (B, n), and ∂loss/∂log p (B, n, 2·(T − 1)) for the chosen and then the rejected reply's tokens.
    """
    # On the CPU, TRL's many small operations cause no waits for a device.
    size, pairs = len(labels), pairs.map(Tensor.cpu)
    votes = torch.stack([labels, 1 - labels]).nan_to_num().cpu().double()
    rows = votes.flatten(0, 1)
    kinds, kind_of = (rows, torch.arange(len(rows))) if one_by_one else rows.unique(dim=0, return_inverse=True)
    local = trainer._stand_in(quiet=True, accelerator=_NO_COLLECTIVES, **_RUNS_NO_MODEL)
    losses = votes.new_zeros(2 * size)
    slopes = votes.new_zeros(2 * size, 2, pairs.scores["log_probs"].size(1))
    for kind in kinds.any(dim=1).nonzero():
        # Sequence k is the preferred reply of pair k as given if k < B, and of pair k − B swapped otherwise.
        preferred = (kind_of == kind).nonzero().squeeze(1)
        part = pairs.map(itemgetter(torch.cat([preferred, (preferred + size) % (2 * size)])))
        with torch.enable_grad():
            log_probs = part.scores["log_probs"].requires_grad_()
            loss = _trl_loss(local, part)
            (slope,) = torch.autograd.grad(loss * len(preferred), log_probs)
        losses[preferred] = loss.item()
        slopes[preferred] = torch.stack((slope * part.batch["completion_mask"][:, 1:]).chunk(2), dim=1).double()
    slopes[size:] = slopes[size:].flip(1)
    by_pair = torch.einsum("obn,ob->bn", votes, losses.view(2, size))
    return by_pair, torch.einsum("obn,obt->bnt", votes, slopes.view(2, size, -1))


def log_trl_metrics(trainer: Any, pairs: ScoredPairs) -> None:
    double = trainer._stand_in(quiet=False, **_RUNS_NO_MODEL)
    _trl_loss(double, pairs)
    trainer._total_train_tokens = double._total_train_tokens


def _trl_loss(trainer: DPOTrainer, pairs: ScoredPairs) -> Tensor:
    chosen, rejected = pairs.reference.chunk(2)
    inputs = pairs.batch | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    return DPOTrainer._compute_loss(trainer, lambda **_: SimpleNamespace(**pairs.scores), inputs, False)
