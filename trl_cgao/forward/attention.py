"""Attention over a `Packing`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .packing import Packing

_MOST_UNFUSED_SCORES = 2048**2


class PackedAttention:
    """An `Attention` that works on one block of a `Packing` at a time, so that groups never meet."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._biases: dict[int | None, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        if window not in self._biases:
            self._biases[window] = [as_bias(visible, value) for visible in self._packing.visibility(window)]
        # Tokens come first in memory, so splitting and joining along them copies the least.
        queries = self._packing.split(query.transpose(1, 2), dim=1)
        keys, values = (
            self._packing.split(states.transpose(1, 2), dim=1, with_context=True) for states in (key, value)
        )
        outputs = [
            _attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias.to(v.device), **options).transpose(
                1, 2
            )
            for q, k, v, bias in zip(queries, keys, values, self._biases[window], strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)


def as_bias(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(like)


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
    # On a CPU, the fused kernel runs at float32's rate, and two bfloat16 products take less than half its time.
    slow_kernel = value.is_cpu and value.dtype == torch.bfloat16
    if slow_kernel and bias.numel() <= _MOST_UNFUSED_SCORES and not options["dropout_p"]:
        return _UnfusedAttention.apply(query, key, value, bias, options["scale"] or query.size(-1) ** -0.5)
    return scaled_dot_product_attention(query, key, value, bias, **options)


class _UnfusedAttention(torch.autograd.Function):
    """softmax(scale·QKᵀ + bias)·V. The length² weights are computed again in the backward pass, not kept."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        # Query heads that share a key head are stacked into one matrix.
        queries = query.to(value.dtype).reshape(key.size(1), -1, query.size(-1))
        keys, values = key[0].to(value.dtype).contiguous(), value[0].contiguous()
        ctx.save_for_backward(queries, keys, values, bias)
        ctx.scale = scale
        return (_weights(queries, keys, bias, scale) @ values).view(*query.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, bias = ctx.saved_tensors
        weights = _weights(queries, keys, bias, ctx.scale)
        stacked = gradient.reshape(len(keys), -1, gradient.size(-1))
        scores = torch.ops.aten._softmax_backward_data(stacked @ values.mT, weights, -1, weights.dtype)
        query_gradient = (scores @ keys).mul_(ctx.scale).view(*gradient.shape[:-1], -1)
        return query_gradient, (scores.mT @ queries).mul_(ctx.scale)[None], (weights.mT @ stacked)[None], None, None


def _weights(queries: Tensor, keys: Tensor, bias: Tensor, scale: float) -> Tensor:
    scores = (queries @ keys.mT).view(-1, *bias.shape)
    return torch.add(bias, scores, alpha=scale, out=scores).softmax(dim=-1).view(len(keys), -1, bias.size(1))
