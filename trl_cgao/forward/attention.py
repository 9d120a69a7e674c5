"""Attention over a `Packing`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .packing import Packing

_LONGEST_UNFUSED = 2048


class PackedMask(Tensor):
    """An attention mask that makes `scaled_dot_product_attention` work on one group at a time.

    transformers hands a 4D mask to the attention kernel untouched, also when it recomputes a checkpointed layer. So
    the layout travels with the call, and the model keeps no state about it. `torch.nn.attention.bias` works alike.
    """

    packing: Packing
    window: int | None
    _biases: dict[int | None, list[Tensor]]

    @classmethod
    def of(cls, packing: Packing, window: int | None = None) -> "PackedMask":
        # Its shape fits no attention scores, so a model that reads it as a plain mask fails instead of leaking.
        mask = torch.empty(1, 1, 0, 0, dtype=torch.bool).as_subclass(cls)
        mask.packing, mask.window, mask._biases = packing, window, {}
        return mask

    def to(self, *args: Any, **kwargs: Any) -> "PackedMask":
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """Attention on (1, heads, N, size) inputs. `options` are those of `scaled_dot_product_attention`."""
        if window not in self._biases:
            self._biases[window] = [
                torch.where(visible, 0.0, -torch.inf).to(value) for visible in self.packing.visibility(window)
            ]
        # Tokens come first in memory, so splitting and joining along them copies the least.
        groups = (states.transpose(1, 2).split(self.packing.group_sizes, dim=1) for states in (query, key, value))
        outputs = [
            _attention(*(states.transpose(1, 2) for states in group), bias.to(value.device), **options).transpose(1, 2)
            for *group, bias in zip(*groups, self._biases[window], strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        options = dict(kwargs or {})
        mask = options.pop("attn_mask")
        return mask.attend(*args, window=mask.window, **options)


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, **options: Any) -> Tensor:
    # On a CPU, the fused kernel runs at float32's rate, and two bfloat16 products take less than half its time.
    if value.is_cpu and value.dtype == torch.bfloat16 and len(bias) <= _LONGEST_UNFUSED and not options["dropout_p"]:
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
    return torch.add(bias, scores, alpha=scale, out=scores).softmax(dim=-1).view(len(keys), -1, len(bias))
