"""Keys and values for decoding, with each prompt's stored once for all its replies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from .attention import PackedAttention, as_bias
from .packing import Packing, can_see

# The buffers grow by this many steps at a time: growing copies them, and unused room costs attention time.
_STEPS_PER_GROWTH = 16


class PromptCache:
    """For each layer, keys and values (prompts, heads, slots, size).

    A prompt's slots hold its own tokens, then its replies' first tokens, then their second tokens, and so on. Each step
    so reads a prompt's keys once for all its replies. Layers are told apart by the order in which they call.

    Args:
        packing: The prompts, one for each reply. Equal prompts form a group.
        width: The most replies to one prompt.
        key_heads: The model's number of key heads, if its query heads share them.
    """

    def __init__(self, packing: Packing, width: int, key_heads: int | None) -> None:
        self._key_heads = key_heads
        self._packed, self._sizes, self._width = PackedAttention(packing), packing.group_sizes, width
        self._layers: list[tuple[Tensor, Tensor]] = []
        self._lengths = torch.tensor(self._sizes, device=packing.tokens.device)
        # Which row of the buffers each prompt has, since prompts whose replies have all ended are dropped.
        self._rows = torch.arange(len(self._sizes), device=self._lengths.device)
        self._step = -1

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        keys, values = (
            pad_sequence(list(self._by_token(states).to(value).split(self._sizes)), batch_first=True).transpose(1, 2)
            for states in (key, value)
        )
        self._layers.append((keys, values))
        return self._packed(query, key, value, window, **options)

    def advance(self, prompts: Tensor, branches: Tensor) -> Tensor:
        """Start a step, and give the positions of the replies that go on: reply `branches[i]` to `prompts[i]`."""
        self._step += 1
        if self._step % _STEPS_PER_GROWTH == 0:
            self._grow(prompts.unique())
        self._live, self._layer = (self._rows[prompts], branches), 0
        self._biases: dict[int | None, Tensor] = {}
        return self._lengths[self._rows[prompts]] + self._step

    def decode(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, **options: Any) -> Tensor:
        keys, values = self._layers[self._layer]
        self._layer += 1
        rows, branches = (index.to(value.device) for index in self._live)
        slots = max(self._sizes) + self._step * self._width + branches
        keys[rows, :, slots], values[rows, :, slots] = self._by_token(key).to(value), self._by_token(value)

        queries = value.new_zeros(len(keys), query.size(1), self._width, query.size(-1))
        queries[rows, :, branches] = query[0].to(value).transpose(0, 1)
        if window not in self._biases:
            self._biases[window] = as_bias(self._visibility(keys.size(2), window), value)
        # Query heads that share a key head are stacked into one matrix.
        stacked = (len(keys), keys.size(1), -1)
        scores = (queries.view(*stacked, query.size(-1)) @ keys.mT).view(*queries.shape[:3], -1)
        scale = options["scale"] or query.size(-1) ** -0.5
        weights = torch.add(self._biases[window].to(value.device), scores, alpha=scale).softmax(dim=-1).to(value)
        outputs = (weights.view(*stacked, keys.size(2)) @ values).view(*queries.shape[:3], -1)
        return outputs[rows, :, branches].transpose(0, 1)[None]

    def _by_token(self, states: Tensor) -> Tensor:
        """(tokens, key heads, size), without the copy of each head that transformers makes for each query head."""
        return states[0, :: states.size(1) // (self._key_heads or states.size(1))].transpose(0, 1)

    def _grow(self, prompts: Tensor) -> None:
        rows, room = self._rows[prompts], (0, 0, 0, _STEPS_PER_GROWTH * self._width)
        for layer, (keys, values) in enumerate(self._layers):
            kept = rows.to(keys.device) if len(rows) < len(keys) else slice(None)
            self._layers[layer] = pad(keys[kept], room).contiguous(), pad(values[kept], room).contiguous()
        self._lengths = self._lengths[rows]
        self._rows[prompts] = torch.arange(len(prompts), device=prompts.device)

    def _visibility(self, slots: int, window: int | None) -> Tensor:
        """(prompts, 1, width, slots)"""
        slot, lengths = torch.arange(slots, device=self._lengths.device), self._lengths[:, None, None, None]
        in_replies = slot - max(self._sizes)
        key_positions = torch.where(in_replies < 0, slot, lengths + in_replies // self._width)
        key_branches = torch.where(in_replies < 0, 0, 1 + in_replies % self._width)
        branches = 1 + torch.arange(self._width, device=slot.device)[:, None]
        is_padding = (slot >= lengths) & (in_replies < 0)
        return can_see(lengths + self._step, branches, key_positions, key_branches, window) & ~is_padding
