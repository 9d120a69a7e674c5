"""A stand-in for the FlashAttention kernels under torch's own `varlen_attn`, which refuses what they refuse."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from trl_cgao.forward import attention, packing


@contextmanager
def flash_attention_on(devices):
    """Inside, the fast forward pass takes `devices` for GPUs with FlashAttention."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(attention, "has_varlen_kernel", devices.__contains__),
        patch.object(packing, "has_varlen_kernel", devices.__contains__),
    ):
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, *layout, scale=None, **window):
    """Tensors are (tokens, heads, size). After the output come by-products, which only the real backward pass needs."""
    _check(query, key, value, *layout[:4])
    queries, keys, values = _by_head(query, key, value)
    weights = _weights(queries, keys, *layout[:2], scale or query.size(2) ** -0.5, **window)
    return _by_token(weights @ values, like=query), *(torch.empty(0) for _ in range(4))


@torch.autocast("cpu", enabled=False)
def _backward(gradient, query, key, value, output, log_sums, *layout, scale=None, **window):
    assert gradient.dtype == query.dtype
    scale = scale or query.size(2) ** -0.5
    queries, keys, values, gradients = _by_head(query, key, value, gradient)
    weights = _weights(queries, keys, *layout[:2], scale, **window)
    score_gradients = scale * torch.ops.aten._softmax_backward_data(gradients @ values.mT, weights, 2, weights.dtype)
    return (
        _by_token(score_gradients @ keys, like=query),
        _by_token(score_gradients.mT @ queries, like=key),
        _by_token(weights.mT @ gradients, like=value),
    )


def _check(query, key, value, query_starts, key_starts, most_queries, most_keys):
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert query.size(2) % 8 == 0 and query.size(2) <= 256
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    assert len(query_starts) == len(key_starts) > 1
    for starts, most, states in [(query_starts, most_queries, query), (key_starts, most_keys, key)]:
        assert (starts.dtype, starts[0], starts[-1], starts.diff().max()) == (torch.int32, 0, len(states), most)


def _weights(queries, keys, query_starts, key_starts, scale, window_size_left, window_size_right, **_):
    """Sequences lie end to end, and a sequence's last query is level with its last key. A window of −1 has no end."""
    (query_sequence, query_place), (key_sequence, key_place) = _places(query_starts), _places(key_starts)
    ahead = key_place - query_place[:, None]
    visible = key_sequence == query_sequence[:, None]
    visible &= (ahead <= window_size_right) | (window_size_right < 0)
    visible &= (-ahead <= window_size_left) | (window_size_left < 0)
    return (scale * queries @ keys.mT).masked_fill(~visible, -torch.inf).softmax(dim=2)


def _places(starts):
    """Each token's sequence, and its position counted from that sequence's end."""
    sequence = torch.repeat_interleave(starts.diff())
    return sequence, torch.arange(len(sequence)) - starts[1:][sequence]


def _by_head(query, *others):
    """Each as (query heads, tokens, size) in float32. Neighbouring query heads may share a key head."""
    return [x.repeat_interleave(query.size(1) // x.size(1), dim=1).transpose(0, 1).float() for x in (query, *others)]


def _by_token(states, like):
    return states.transpose(0, 1).unflatten(1, (like.size(1), -1)).sum(dim=2).to(like.dtype).contiguous()
