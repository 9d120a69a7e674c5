"""How our attention gets into a model without changing it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """Attention on (1, heads, tokens, size) inputs. `options` are those of `scaled_dot_product_attention`."""


class AttentionMask(Tensor):
    """A mask that makes `scaled_dot_product_attention` call `attention` instead.

    transformers hands a 4D mask to the attention kernel untouched, also when it recomputes a checkpointed layer. So
    the layout travels with the call, and the model keeps no state about it. `torch.nn.attention.bias` works alike.
    """

    attention: Attention
    window: int | None

    @classmethod
    def of(cls, attention: Attention, window: int | None = None) -> AttentionMask:
        # Its shape fits no attention scores, so a model that reads it as a plain mask fails instead of leaking.
        mask = torch.empty(1, 1, 0, 0, dtype=torch.bool).as_subclass(cls)
        mask.attention, mask.window = attention, window
        return mask

    def to(self, *args: Any, **kwargs: Any) -> AttentionMask:
        return self

    def __getitem__(self, index: Any) -> AttentionMask:
        """Some versions of transformers cut the mask to the length of the keys."""
        return self

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        options = dict(kwargs or {})
        mask = options.pop("attn_mask")
        query, key, value = args
        if query.size(2) > key.size(2):
            # For a lone token, transformers passes the query heads that share a key head as if they were tokens.
            query, options = query.reshape(1, -1, 1, query.size(-1)), options | {"enable_gqa": True}
        return mask.attention(query, key, value, mask.window, **options)
