"""The output layer, on chosen tokens only and without ever holding all their logits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# On a CPU a tile of logits should stay in the cache; on an accelerator, kernels should be few.
_CPU_TILE, _ACCELERATOR_TILE = 1 << 20, 1 << 26


class TokenScores(NamedTuple):
    """One number for each token, under the names of TRL's `FusedCausalLMOutput`. Only `log_probs` has a gradient."""

    log_probs: Tensor
    entropy: Tensor
    log_sum_sq_probs: Tensor
    mean_logits: Tensor
    is_top1: Tensor


def score_tokens(
    hidden: Tensor, head: nn.Linear, targets: Tensor, statistics: bool, temperature: float = 1.0
) -> TokenScores:
    """Score `targets` (N,) from the states `hidden` (N, size) before them.

    Without `statistics`, only `log_probs` and `is_top1` are meaningful.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    backward = torch.is_grad_enabled() and hidden.requires_grad
    with torch.autocast(device, enabled=False):
        return TokenScores(
            *_TiledScores.apply(hidden.to(dtype), head.weight, targets, temperature, statistics, backward)
        )


class _TiledScores(torch.autograd.Function):
    """An online softmax over tiles of the vocabulary.

    ∂ log p / ∂ hidden is the target's embedding minus the expected embedding. The forward pass sums that up while it
    has each tile at hand, so a frozen head's backward pass needs no logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, statistics: bool, backward: bool
    ) -> tuple[Tensor, ...]:
        target_logit, mass, weighted_logits, squared_mass, logit_sum = hidden.new_zeros(
            5, len(hidden), dtype=torch.float
        )
        peak = torch.full_like(mass, torch.finfo(torch.float).min)
        embedding = torch.zeros_like(hidden, dtype=torch.float)
        for start, rows, logits, scratch, cast in _tiles(hidden, weight, temperature):
            in_tile = logits.gather(1, (targets - start).clamp(0, len(rows) - 1)[:, None]).squeeze(1)
            target_logit = torch.where(targets >= start, in_tile, target_logit)
            new_peak = torch.maximum(peak, logits.amax(dim=1))
            rescale, peak = (peak - new_peak).exp(), new_peak
            unnormalised = torch.sub(logits, peak[:, None], out=scratch).exp_()
            mass = mass * rescale + unnormalised.sum(dim=1)
            if backward:
                embedding.mul_(rescale[:, None]).add_(cast.copy_(unnormalised) @ rows)
            if statistics:
                logit_sum += logits.sum(dim=1)
                weighted_logits = weighted_logits * rescale + logits.mul_(unnormalised).sum(dim=1)
                squared_mass = squared_mass * rescale**2 + torch.linalg.vector_norm(unnormalised, dim=1) ** 2

        log_total = peak + mass.log()
        state_gradient = weight[targets] - embedding / mass[:, None] if backward else None
        ctx.save_for_backward(hidden, weight, targets, log_total, state_gradient)
        ctx.temperature = temperature
        extras = log_total - weighted_logits / mass, (squared_mass / mass**2).log(), logit_sum / len(weight)
        is_top1 = target_logit >= peak
        ctx.mark_non_differentiable(*extras, is_top1)
        return target_logit - peak - mass.log(), *extras, is_top1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_total, state_gradient = ctx.saved_tensors
        gradient = gradient / ctx.temperature
        hidden_gradient = (gradient[:, None] * state_gradient).to(hidden.dtype) if state_gradient is not None else None
        weight_gradient = None
        if ctx.needs_input_grad[1]:
            weighted_states = (gradient[:, None] * hidden).to(hidden.dtype)
            weight_gradient = torch.zeros_like(weight).index_add_(0, targets, weighted_states.to(weight.dtype))
            for start, rows, logits, _, cast in _tiles(hidden, weight, ctx.temperature):
                probabilities = cast.copy_(logits.sub_(log_total[:, None]).exp_())
                weight_gradient[start : start + len(rows)] -= probabilities.T @ weighted_states
        return hidden_gradient, weight_gradient, None, None, None, None


def _tiles(hidden: Tensor, weight: Tensor, temperature: float) -> Iterator[tuple[int, Tensor, Tensor, Tensor, Tensor]]:
    """For each slice of the vocabulary: its first id, its embeddings, and its logits (N, slice) in float32.

    Then come two buffers of that shape, in float32 and in the type of `hidden`. All tiles use the same memory,
    since glibc would hand out fresh pages for each.
    """
    width = max(1024, (_CPU_TILE if hidden.is_cpu else _ACCELERATOR_TILE) // max(1, len(hidden)) // 1024 * 1024)
    size = len(hidden) * min(width, len(weight))
    buffers = [hidden.new_empty(size, dtype=dtype) for dtype in (torch.float, torch.float, hidden.dtype)]
    for start in range(0, len(weight), width):
        rows = weight[start : start + width].to(hidden.dtype)
        logits, scratch, cast = (flat[: len(hidden) * len(rows)].view(len(hidden), len(rows)) for flat in buffers)
        logits.copy_(torch.mm(hidden, rows.T, out=cast))
        yield start, rows, logits if temperature == 1 else logits.div_(temperature), scratch, cast
