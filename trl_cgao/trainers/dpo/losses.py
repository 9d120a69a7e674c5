"""DPO's losses, as pure functions. They are TRL's, but for each pair, where TRL gives only a batch's mean."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from trl import DPOConfig


class ScoredPairs(NamedTuple):
    """B pairs of sequences of T + 1 tokens. Along the second dimension, the preferred reply comes first.

    Attributes:
        log_probs: (B, 2, T) the policy's log-probability of each token after the first, and 0 outside the reply.
        reference_log_probs: (B, 2) the reference policy's log-probability of each whole reply.
        completion_mask: (B, 2, T + 1) which tokens belong to the reply.
        log_sum_sq_probs: (B, 2, T) the log of the sum of the policy's squared probabilities, for `use_weighting`.
    """

    log_probs: Tensor
    reference_log_probs: Tensor
    completion_mask: Tensor
    log_sum_sq_probs: Tensor

    def reply_log_probs(self, ld_alpha: float | None) -> Tensor:
        """(B, 2). With LD-DPO's `ld_alpha`, the tokens beyond the shorter reply's length count that much."""
        if ld_alpha is None:
            return self.log_probs.sum(dim=2)
        position = self.completion_mask[..., 1:].cumsum(dim=2)
        is_beyond = position > position[..., -1:].amin(dim=1, keepdim=True)
        return torch.where(is_beyond, ld_alpha * self.log_probs, self.log_probs).sum(dim=2)

    def log_ratios(self, ld_alpha: float | None) -> Tensor:
        """(B, 2) how much more likely the policy makes each reply than the reference does."""
        return self.reply_log_probs(ld_alpha) - self.reference_log_probs

    def margins(self, beta: float, ld_alpha: float | None) -> Tensor:
        """(B, 1) the policy's log-odds that the first reply is the better one."""
        return -beta * self.log_ratios(ld_alpha).diff(dim=1)


def pair_gains(labels: Tensor, margins: Tensor) -> Tensor:
    """From −1 to 1: how far the policy has come to side with each label. It is NaN where there is no opinion."""
    return (2 * labels - 1) * torch.tanh(margins / 2)


@torch.enable_grad()
def stakeholder_losses(
    pairs: ScoredPairs, labels: Tensor, beta: float, config: DPOConfig, one_by_one: bool
) -> tuple[Tensor, Tensor]:
    """Each stakeholder's loss on each pair, and its gradient.

    A label y is a vote of y for the pair as it is given, and of 1 − y for the pair with its replies swapped.

    Args:
        labels: (B, n), with NaN for no opinion.
        one_by_one: Whether a batch-level loss takes each pair alone, instead of all pairs that have the same votes.

    Returns:
        The losses (B, n), and their gradients (B, n, 2·T) in the `log_probs` of both replies.
    """
    votes = torch.stack([labels, 1 - labels]).nan_to_num().double()
    both_orders = ScoredPairs(*(torch.cat([part, part.flip(1)]) for part in pairs))
    groups = torch.arange(2 * len(labels)) if one_by_one else votes.flatten(0, 1).unique(dim=0, return_inverse=True)[1]
    log_probs = both_orders.log_probs.requires_grad_()
    losses = dpo_losses(both_orders, beta, config, groups)
    (gradients,) = torch.autograd.grad(losses.sum(), log_probs)
    as_given, swapped = (gradients * both_orders.completion_mask[..., 1:]).chunk(2)
    gradients = torch.stack([as_given, swapped.flip(1)]).flatten(2)
    # In an order that nobody votes for, some losses overflow.
    is_voted = votes.any(dim=2)
    losses, gradients = losses.detach().view(2, -1).where(is_voted, 0), gradients.where(is_voted[..., None], 0)
    return torch.einsum("obn,ob->bn", votes, losses.double()), torch.einsum("obn,obt->bnt", votes, gradients.double())


def dpo_losses(pairs: ScoredPairs, beta: float, config: DPOConfig, groups: Tensor) -> Tensor:
    """(B,) each pair's loss under the config's `loss_type`. Their mean is TRL's loss if all are in one group.

    Args:
        groups: (B,) numbers that say which pairs a batch-level loss (`aot`, `aot_unpaired` and `sft`) takes together.
    """
    weighted_types = zip(config.loss_type, config.loss_weights or [1.0] * len(config.loss_type), strict=True)
    terms = [weight * _losses(name, pairs, beta, config, groups) for name, weight in weighted_types]
    losses = torch.stack(terms).sum(dim=0)
    if not config.use_weighting:
        return losses
    # WPO (Zhou et al., 2024) weighs a pair by how likely the policy would be to write its replies.
    in_reply = pairs.completion_mask[..., 1:]
    aligned = ((pairs.log_probs.detach() - pairs.log_sum_sq_probs) * in_reply).sum(dim=2)
    return losses * (aligned / in_reply.sum(dim=2).clamp(min=1)).sum(dim=1).exp()


def _losses(loss_type: str, pairs: ScoredPairs, beta: float, config: DPOConfig, groups: Tensor) -> Tensor:
    log_ratios, smoothing = pairs.log_ratios(config.ld_alpha), config.label_smoothing
    chosen, rejected = beta * log_ratios.T
    scores = _f_divergence_scores(log_ratios, config)
    logits = beta * (scores[:, 0] - scores[:, 1])
    per_token = scores / pairs.completion_mask.sum(dim=2).clamp(min=1)
    match loss_type:
        case "sigmoid":
            return -logsigmoid(logits)
        case "sigmoid_norm":
            return -logsigmoid(beta * (per_token[:, 0] - per_token[:, 1]))
        case "hinge":
            return torch.relu(1 - logits)
        case "ipo":
            return (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)) ** 2
        case "exo_pair":
            as_labelled = logits.sigmoid() * (logsigmoid(logits) - math.log1p(-smoothing))
            return as_labelled + (-logits).sigmoid() * (logsigmoid(-logits) - math.log(smoothing))
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "robust":
            return (smoothing * logsigmoid(-logits) - (1 - smoothing) * logsigmoid(logits)) / (1 - 2 * smoothing)
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5) ** 2 + (rejected + 0.5) ** 2) / beta**2
        case "aot" | "aot_unpaired":
            if loss_type == "aot":
                both = pairs.reply_log_probs(config.ld_alpha), pairs.reference_log_probs
                chosen, rejected = (beta * (log_probs[:, 0] - log_probs[:, 1]) for log_probs in both)
            gaps = _sorted_within(groups, chosen) - _sorted_within(groups, rejected)
            return -(1 - smoothing) * logsigmoid(gaps) - smoothing * logsigmoid(-gaps)
        case "apo_zero":
            return 1 - chosen.sigmoid() + rejected.sigmoid()
        case "apo_down":
            return chosen.sigmoid() + 1 - (chosen - rejected).sigmoid()
        case "discopop":
            blend = (logits / config.discopop_tau).sigmoid()
            return -logsigmoid(logits) * (1 - blend) + (-logits).exp() * blend
        case "sft":
            together = (groups[:, None] == groups).to(logits)
            tokens = together @ pairs.completion_mask[:, 0, 1:].sum(dim=1).to(logits)
            return -(together @ pairs.log_probs[:, 0].sum(dim=1)) / tokens
        case "udpo":
            odds = torch.tensor(smoothing / (1 - smoothing))
            scale = (1 + odds.sqrt()) / (1 - odds.sqrt())
            return -scale * torch.logaddexp(logsigmoid(logits), odds.log() + logsigmoid(-logits))
    raise ValueError(f"Unknown loss type {loss_type!r}.")


def _f_divergence_scores(log_ratios: Tensor, config: DPOConfig) -> Tensor:
    """The replies' implicit rewards, before beta, under f-DPO (Wang et al., 2024)."""
    power = config.f_alpha_divergence_coef - 1
    match config.f_divergence_type:
        case "forward_kl":
            return 1 - (-log_ratios).exp()
        case "js_divergence":
            return math.log(2) + logsigmoid(log_ratios)
        case "alpha_divergence" if abs(power) >= 1e-6:
            return ((power * log_ratios).clamp(max=80).exp() - 1) / power
    return log_ratios


def _sorted_within(groups: Tensor, values: Tensor) -> Tensor:
    """`values` rearranged so that those of each group rise, in the places that the group had."""
    by_value = values.argsort(stable=True)
    by_group_and_value = by_value[groups[by_value].argsort(stable=True)]
    return values[by_group_and_value][groups.argsort(stable=True).argsort()]
