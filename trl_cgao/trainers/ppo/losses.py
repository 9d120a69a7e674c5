"""PPO's advantages and value loss, as pure functions, for n stakeholders at once.

B replies have up to T tokens, and `mask` (B, T) marks those that the policy chose.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .config import CGAOPPOConfig

# Sums a tensor over the processes.
Total = Callable[[Tensor], Tensor]


def advantages_and_returns(
    scores: Tensor, kl: Tensor, values: Tensor, mask: Tensor, weights: Tensor, config: CGAOPPOConfig, total: Total
) -> tuple[Tensor, Tensor]:
    """The policy's whitened advantages (B, T), and the returns (B, T, n) that the critics should predict.

    Args:
        scores: (B, n) each reply's rewards, with NaN for no opinion.
        kl: (B, T) each token's estimate of the KL to the reference.
        values: (B, T, n) the critics' values when the replies were sampled.
        weights: (n,) the stakeholders' weights.
    """
    is_scored = ~scores.isnan()
    rewards = token_rewards(scores.nan_to_num(), config.kl_coef * kl, mask)
    if config.whiten_rewards:
        rewards = whiten(rewards, mask[..., None] * is_scored[:, None], total, shift_mean=False)
    with torch.autocast(mask.device.type, enabled=False):
        own = generalized_advantages(rewards, values, mask, config.gamma, config.lam)
    # Those with an opinion on a reply divide all the weight on it, so that its KL still counts once.
    weights = weights * is_scored
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-30)
    advantages = whiten((own * weights[:, None]).sum(dim=2), mask * weights.any(dim=1, keepdim=True), total)
    return advantages, own + values


def kl_penalties(log_probs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """(B, T) estimates of the KL to the reference (Schulman, 2020)."""
    log_ratio = reference - log_probs
    return -log_ratio if estimator == "k1" else log_ratio.expm1() - log_ratio


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor) -> Tensor:
    """(B, T, n): the `scores` (B, n) on each reply's last token, less the `penalties` (B, T) on every token.

    Every stakeholder bears the whole penalty. Their weights sum to 1, so it counts once.
    """
    last = mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True)
    return (last[..., None] * scores[:, None] - penalties[..., None]) * mask[..., None]


def generalized_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al., 2016) from `rewards` and `values`, both (B, T, n). The value after the end is 0."""
    # A tool's answer is part of the step from one chosen token to the next, so the chosen ones are moved together.
    order = mask.argsort(dim=1, descending=True, stable=True)[..., None].expand_as(values)
    rewards, values = ((own * mask[..., None]).gather(1, order) for own in (rewards, values))
    errors = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 0, 0, 1)) - values
    ahead = torch.arange(mask.size(1), device=mask.device) - torch.arange(mask.size(1), device=mask.device)[:, None]
    discounts = ((gamma * lam) ** ahead.clamp(min=0) * (ahead >= 0)).to(errors)
    return errors.scatter(1, order, discounts @ errors)


def whiten(values: Tensor, mask: Tensor, total: Total, shift_mean: bool = True) -> Tensor:
    """`values` (B, T, ...) with unit variance where `mask` (the same shape) is set, and 0 elsewhere.

    Args:
        shift_mean: Move the mean to 0. Otherwise it stays where it was.
    """
    count = total(mask.sum(dim=(0, 1)))
    mean = total((values * mask).sum(dim=(0, 1))) / count.clamp(min=1)
    variance = total(((values - mean) ** 2 * mask).sum(dim=(0, 1))) / (count - 1).clamp(min=1)
    return ((values - mean) * torch.rsqrt(variance + 1e-8) + (0 if shift_mean else mean)) * mask


def clipped_value_losses(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Half the squared error, or that of the value clipped near the old one if larger. All are (B, T, n)."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
