"""Attention over a `Packing`."""

from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from ..hardware import has_varlen_kernel
from .packing import Packing

_MAX_UNFUSED_SCORES = 2048**2


class PackedAttention:
    """An `Attention` that computes only the blocks of a `Packing`, so that groups never meet."""

    def __init__(self, packing: Packing) -> None:
        self._packing = packing
        self._biases: dict[int | None, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        size = value.size(-1)
        suits_kernel = value.element_size() == 2 and size % 8 == 0 and size <= 128 and not options["dropout_p"]
        attend = self._all_blocks if suits_kernel and has_varlen_kernel(value.device) else self._block_by_block
        return attend(query, key, value, window, **options)

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """Each block's keys among the N tokens; and where its queries and keys start, and their largest numbers."""
        device, everything = self._packing.tokens.device, torch.arange(len(self._packing.tokens))
        queries, keys = self._packing.split(everything), self._packing.split(everything, with_context=True)
        query_starts, key_starts = (
            torch.tensor([0, *accumulate(map(len, parts))], dtype=torch.int32).to(device) for parts in (queries, keys)
        )
        return torch.cat(keys).to(device), query_starts, key_starts, max(map(len, queries)), max(map(len, keys))

    def _all_blocks(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """One FlashAttention call. It aligns a block's last query with its last key, so the context is all visible."""
        *indices, max_queries, max_keys = self._layout
        index, query_starts, key_starts = (tensor.to(value.device) for tensor in indices)
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        output: Any = varlen_attn(
            query.contiguous(),
            key.index_select(0, index),
            value.index_select(0, index),
            query_starts,
            key_starts,
            max_queries,
            max_keys,
            scale=options["scale"],
            window_size=(-1 if window is None else window - 1, 0),
            enable_gqa=query.size(1) != key.size(1),
        )
        return output.transpose(0, 1)[None]

    def _block_by_block(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        if window not in self._biases:
            self._biases[window] = [as_bias(visible, value) for visible in self._packing.visibility(window)]
        # Tokens come first in memory, so splitting and joining along them copies the least.
        queries = self._packing.split(query.transpose(1, 2), dim=1)
        keys, values = (
            self._packing.split(states.transpose(1, 2), dim=1, with_context=True) for states in (key, value)
        )
        blocks = zip(queries, keys, values, self._biases[window], strict=True)
        outputs = [
            _attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias.to(v.device), **options)
            for q, k, v, bias in blocks
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def as_bias(visible: Tensor, like: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(like)


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
    # On a CPU, the fused kernel runs at float32's rate, and two bfloat16 products take less than half its time.
    slow_kernel = value.is_cpu and value.dtype == torch.bfloat16
    if slow_kernel and bias.numel() <= _MAX_UNFUSED_SCORES and not options["dropout_p"]:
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
