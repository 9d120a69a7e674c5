"""Attention over a `Packing`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .packing import Packing


class PackedMask(Tensor):
    """An attention mask that makes `scaled_dot_product_attention` work on one group at a time.

    transformers hands a 4D mask to the attention kernel untouched, also when it recomputes a checkpointed layer. So
    the layout travels with the call, and the model keeps no state about it. `torch.nn.attention.bias` works alike.
    """

    packing: Packing
    window: int | None
    _visibility: dict[int | None, list[Tensor]]

    @classmethod
    def of(cls, packing: Packing, window: int | None = None) -> "PackedMask":
        # Its shape fits no attention scores, so a model that reads it as a plain mask fails instead of leaking.
        mask = torch.empty(1, 1, 0, 0, dtype=torch.bool).as_subclass(cls)
        mask.packing, mask.window, mask._visibility = packing, window, {}
        return mask

    def to(self, *args: Any, **kwargs: Any) -> "PackedMask":
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        """Attention on (1, heads, N, size) inputs. `options` are those of `scaled_dot_product_attention`."""
        if window not in self._visibility:
            self._visibility[window] = self.packing.visibility(window)
        groups = (states.transpose(1, 2).split(self.packing.group_sizes, dim=1) for states in (query, key, value))
        outputs = [
            scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible.to(q.device), **options
            ).transpose(1, 2)
            for q, k, v, visible in zip(*groups, self._visibility[window], strict=True)
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        options = dict(kwargs or {})
        mask = options.pop("attn_mask")
        return mask.attend(*args, window=mask.window, **options)
