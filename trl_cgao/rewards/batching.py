"""Feeding token sequences of any lengths to a scoring model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad

_CPU_TOKENS, _ACCELERATOR_TOKENS = 1 << 12, 1 << 15
# Tokenizers without a limit report a huge one.
_NO_LIMIT = 1 << 24


def by_token_budget(sequences: list[list[int]], device: torch.device) -> Iterator[list[int]]:
    """Split the indices of `sequences` into consecutive batches that, once padded, stay within a memory budget."""
    budget = _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS
    rows: list[int] = []
    longest = 0
    for row, sequence in enumerate(sequences):
        if rows and (len(rows) + 1) * max(longest, len(sequence)) > budget:
            yield rows
            rows, longest = [], 0
        rows.append(row)
        longest = max(longest, len(sequence))
    if rows:
        yield rows


def padded(sequences: list[list[int]], pad_token_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, padded on the right."""
    tensors = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return pad(tensors, pad_token_id).to(device), pad([torch.ones_like(ids) for ids in tensors]).to(device)


def length_limit(model: Any, tokenizer: Any, chosen: int | None = None) -> int | None:
    """The lowest of the model's, the tokenizer's and the `chosen` limit on tokens, or None if there is none."""
    limits = (
        chosen,
        getattr(tokenizer, "model_max_length", None),
        getattr(model.config.get_text_config(), "max_position_embeddings", None),
    )
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)
